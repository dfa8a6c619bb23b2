#include "profile/recording.h"

#include <errno.h>

void recording_free(struct recording *recording) {
  profile_decoder_free(&recording->decoder);
  aggregate_clear(&recording->samples);
  *recording = (struct recording){0};
}

static int take_sample(void *context, const struct decoded_sample *decoded) {
  struct recording *recording = context;
  struct timed_sample timed = {{decoded->thread, decoded->stack, thread_state_name(decoded->state),
                                decoded->count, decoded->count * decoded->weight},
                               decoded->time_ns,
                               decoded->is_span};
  if (recording->to_ns && !timed_sample_clip(&timed, recording->from_ns, recording->to_ns))
    return 0;
  timed.at_ns -= recording->from_ns;
  if (timed.sample.count > UINT64_MAX - recording->weighted_count)
    return -EPROTO;
  int result = aggregate_add(&recording->samples, &recording->decoder, timed);
  if (result < 0)
    return result;
  recording->sample_count += timed.is_span ? timed.sample.count : 1;
  recording->weighted_count += timed.sample.count;
  recording->weight += timed.sample.time_ns;
  return recording->copy ? aggregate_add(recording->copy, &recording->decoder, timed) : 0;
}

static int take_wait(void *context, struct profile_wait wait) {
  struct recording *recording = context;
  if (recording->to_ns && !profile_wait_overlaps(&wait, recording->from_ns, recording->to_ns))
    return 0;
  wait.start_unix_ns -= recording->from_ns;
  return aggregate_add_wait(&recording->samples, &recording->decoder, wait)
             ?: recording->copy ? aggregate_add_wait(recording->copy, &recording->decoder, wait)
                                : 0;
}

int recording_feed(struct recording *recording, const uint8_t *bytes, size_t size) {
  recording->decoder.take = take_sample;
  recording->decoder.take_wait = take_wait;
  recording->decoder.context = recording;
  return profile_decoder_feed(&recording->decoder, bytes, size);
}

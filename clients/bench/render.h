// Results as text, Markdown, JSON and a plot. Each function appends to `out`.
#pragma once

#include "bench/results.h"

void bench_write_text_heading(const struct bench_results *results, struct buffer *out);
void bench_write_text_table(struct bench_table *table, struct buffer *out);

void bench_write_text(const struct bench_results *results, struct buffer *out);
void bench_write_markdown(const struct bench_results *results, struct buffer *out);
void bench_write_json(const struct bench_results *results, struct buffer *out);
void bench_write_plot(const struct bench_results *results, struct buffer *out);

struct bench_figure {
  char text[40];
};

// Three significant digits or the whole number, with thousands set apart.
struct bench_figure bench_figure(double value);
const char *bench_unit_name(enum bench_unit unit);

#include "bridges/http/home.h"

#include <microhttpd.h>

static const unsigned char home_html[] = {
#include "bridges/http/home_html.inc"
    0};
static const unsigned char home_css[] = {
#include "bridges/http/home_css.inc"
    0};
static const unsigned char home_js[] = {
#include "bridges/http/home_js.inc"
    0};

// home.html leaves its body open.
void home_write(struct reply *reply) {
  reply->head = (struct reply_head){MHD_HTTP_OK, CONTENT_HOME};
  buffer_printf(&reply->body, "%s<style>\n%s</style>\n<script>\n%s</script>\n", home_html, home_css,
                home_js);
}

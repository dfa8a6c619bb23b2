#include "viewer/viewer.h"

const char *const viewer_html = (const char *)(const unsigned char[]){
#include "viewer/page_html.inc"
    0};
const char *const viewer_style = (const char *)(const unsigned char[]){
#include "viewer/page_css.inc"
    0};
const char *const viewer_script = (const char *)(const unsigned char[]){
#include "viewer/page_js.inc"
    0};

// The flame graph that runs in a browser. Its HTML has places for the rest: {{title}}, {{style}},
// {{script}} and {{data}}.
#pragma once

extern const char *const viewer_html, *const viewer_style, *const viewer_script;

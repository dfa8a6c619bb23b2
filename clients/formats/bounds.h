// Limits of the profile formats.
#pragma once

// The slots of a page's timeline. More are merged, 2, 5, 10, 20... into one.
#define LIMIT_PAGE_SLOTS 2000U

#include "text/output/scan.h"

scan_result scan_find_first(const char *text, size_t n, const char *const *needles,
                            size_t needle_count) {
    scan_result result = {n, nullptr};
    size_t end = n;
    for (size_t i = 0; i < needle_count; i++) {
        size_t needle_length = strlen(needles[i]);
        const char *match = memmem(text, end, needles[i], needle_length);
        if (!match) continue;
        size_t start = (size_t)(match - text);
        if (start + needle_length == end && start > result.safe_length) continue;
        result = (scan_result){start, needles[i]};
        end = start + needle_length;
    }
    for (size_t at = 0; at < n && !result.found; at++) {
        for (size_t i = 0; i < needle_count; i++) {
            if (text[at] == needles[i][0] && scan_match_prefix(text + at, n - at, needles[i])) {
                return (scan_result){at, nullptr};
            }
        }
    }
    return result;
}

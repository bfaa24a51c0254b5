/* The output parsers must produce the same parts for any chunking of the text, and always valid
 * UTF-8. Input: one byte of parser options, one byte that seeds the chunk sizes, then the model's
 * text. */
#include <assert.h>

#include "kernels/batch/sampling.h"
#include "text/output/output.h"

static const char TOOLS[] =
    "[{\"function\":{\"name\":\"f\",\"parameters\":{\"properties\":{\"s\":{\"type\":\"string\"},"
    "\"n\":{\"type\":[\"number\",\"null\"]}}}}}]";

/* A `seed` of 0 feeds the text in one chunk. */
static void parse_in_chunks(output_rules rules, const char *text, size_t n, uint64_t seed,
                            bytes *out) {
    output o = {rules};
    for (size_t offset = 0, chunk_bytes; offset < n; offset += chunk_bytes) {
        chunk_bytes = seed ? sampling_splitmix64(seed + offset) % 7 + 1 : n;
        chunk_bytes = MIN(chunk_bytes, n - offset);
        if (!output_feed(&o, text + offset, chunk_bytes)) break;
    }
    output_finish(&o);
    for (const output_part *part = o.parts.items; o.parts.n && part < o.parts.items + o.parts.n;
         part++) {
        assert(utf8_get_valid_length(part->text.data, part->text.n) == part->text.n);
        bytes_printf(out, "%d %s %zu:", part->kind, part->name ? part->name : "", part->text.n);
        bytes_append(out, part->text.data, part->text.n);
    }
    bytes_add(out, o.stop ? o.stop : "");
    output_free(&o);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t n) {
    static const char *const STOPS[] = {"aab", "\n\n", "東京", "<tool", "b <", "call>x"};
    static cJSON *tools;
    if (!tools) tools = cJSON_Parse(TOOLS);
    if (n < 2) return 0;
    size_t stop_count = data[1] % 3;
    output_rules rules = {(data[0] & 3) % 3,   data[0] >> 2 & 3, tools,        data[0] & 16,
                          STOPS + data[1] % 5, stop_count,       data[0] & 32, data[0] & 64};
    bytes unchunked = {}, chunked = {};
    parse_in_chunks(rules, (const char *)data + 2, n - 2, 0, &unchunked);
    parse_in_chunks(rules, (const char *)data + 2, n - 2, data[1] + 1, &chunked);
    assert(unchunked.n == chunked.n && !memcmp(unchunked.data, chunked.data, unchunked.n));
    bytes_free(&unchunked);
    bytes_free(&chunked);
    return 0;
}

/* The input is a tokenizer.json, a NUL, then text to encode. Without a NUL it is text for the demo
 * tokenizer, whose tokens must decode to the text's NFC form. */
#include "text/tokenizer/nfc.h"
#include "text/tokenizer/tokenizer.h"

static bool round_trip(const tokenizer *t, const char *text, size_t n, int flags, bytes *out) {
    int_vec ids = {};
    bool ok = tokenizer_encode(t, text, n, flags, &ids, &(error_msg){});
    for (size_t i = 0; i < ids.n; i++) {
        if (ids.items[i] < 0 || ids.items[i] >= tokenizer_get_vocab_size(t)) abort();
        if (!flags && tokenizer_is_special(t, ids.items[i])) abort();
        size_t piece_bytes;
        const char *piece = tokenizer_get_piece(t, ids.items[i], &piece_bytes);
        bytes_append(out, piece, piece_bytes);
    }
    vec_free(&ids);
    return ok;
}

static void check_text(const char *text, size_t n) {
    static tokenizer *demo_tokenizer;
    if (!demo_tokenizer) {
        demo_tokenizer = tokenizer_load(GALLOP_SOURCE_DIR "/models/demo/target/tokenizer.json",
                                        nullptr, &(error_msg){});
    }
    bytes out = {}, normalized_output = {}, normalized_input = {};
    if (round_trip(demo_tokenizer, text, n, 0, &out) != (utf8_get_valid_length(text, n) == n))
        abort();
    if (out.n) {
        /* A combining mark is not composed with a preceding added token, so normalize both. */
        nfc_append(&normalized_input, text, n);
        nfc_append(&normalized_output, out.data, out.n);
        if (normalized_output.n != normalized_input.n ||
            memcmp(normalized_output.data, normalized_input.data, normalized_input.n) != 0)
            abort();
    }
    bytes_free(&out);
    bytes_free(&normalized_output);
    bytes_free(&normalized_input);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t n) {
    const char *text = (const char *)data, *end = n ? memchr(text, 0, n) : nullptr;
    if (!end) {
        check_text(text, n);
        return 0;
    }
    bytes json = {}, out = {};
    bytes_append(&json, text, (size_t)(end - text));
    tokenizer *t = tokenizer_parse(&json, nullptr, &(error_msg){});
    for (int flags = 0; t && flags < 4; flags += 3)
        round_trip(t, end + 1, n - json.n - 1, flags, &out);
    tokenizer_destroy(t);
    bytes_free(&json);
    bytes_free(&out);
    return 0;
}

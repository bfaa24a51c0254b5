/* tokenize TOKENIZER_JSON|GGUF FLAGS: reads texts, each as its length, a newline and its bytes, and
 * prints a line of ids for each. With FLAGS "pieces", prints every token's bytes in hex instead.
 * Timings go to stderr. */
#include <stdio.h>

#include "base/clock.h"
#include "base/file.h"
#include "text/model_text.h"

static void print_pieces(const tokenizer *t) {
    for (int32_t id = 0; id < tokenizer_get_vocab_size(t); id++) {
        size_t n;
        const char *piece = tokenizer_get_piece(t, id, &n);
        for (size_t i = 0; i < n; i++) printf("%02x", (unsigned char)piece[i]);
        puts(tokenizer_is_special(t, id) ? " special" : "");
    }
}

static bool print_ids(const tokenizer *t, int flags, error_msg *err) {
    bytes input = {};
    int_vec ids = {};
    double encode_s = 0;
    bool ok = file_read("/dev/stdin", &input, err);
    for (char *at = input.data; ok && at < input.data + input.n; ids.n = 0) {
        size_t n = strtoull(at, &at, 10);
        double start = clock_get_seconds();
        ok = tokenizer_encode(t, at + 1, n, flags, &ids, err);
        encode_s += clock_get_seconds() - start;
        at += 1 + n;
        for (size_t i = 0; i < ids.n; i++) printf("%d ", ids.items[i]);
        putchar('\n');
    }
    fprintf(stderr, "encode: %.1f ms\n", 1e3 * encode_s);
    bytes_free(&input);
    vec_free(&ids);
    return ok;
}

static tokenizer *load_tokenizer(const char *path, error_msg *err) {
    if (!strstr(path, ".gguf")) return tokenizer_load(path, nullptr, err);
    checkpoint *c = checkpoint_open(path, CHECKPOINT_SHAPES, err);
    tokenizer *t = c ? tokenizer_create_from_gguf(checkpoint_get_gguf_metadata(c), err) : nullptr;
    checkpoint_close(c);
    return t;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    error_msg err;
    double start = clock_get_seconds();
    tokenizer *t = load_tokenizer(argv[1], &err);
    fprintf(stderr, "load: %.1f ms\n", 1e3 * (clock_get_seconds() - start));
    bool ok = t;
    if (ok && strcmp(argv[2], "pieces") == 0) {
        print_pieces(t);
    } else if (ok) {
        ok = print_ids(t, (int)strtol(argv[2], nullptr, 10), &err);
    }
    if (!ok) fprintf(stderr, "%s\n", err.text);
    tokenizer_destroy(t);
    return !ok;
}

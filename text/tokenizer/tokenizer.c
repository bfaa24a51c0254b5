/* Encoding pipeline: split at raw added tokens, normalize, split at normalized added tokens,
 * pre-tokenize into words, and apply BPE to each word. */
#include <utf8proc.h>

#include "text/tokenizer/nfc.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/tokenizer_internal.h"

constexpr int MAX_TEXT_BYTES = 1 << 30;
constexpr int MAX_ADDED_BYTES = 1024;

/* Unicode's White_Space property. PCRE2's \s also matches U+180E. */
#define SPACES "\\t-\\r\\x{85}\\p{Z}"

bool tokenizer_add_split(tokenizer *t, const char *pattern, error_msg *err) {
    if (t->split_count == TOKENIZER_MAX_SPLITS) {
        return error_set(err, "more than %d pre-tokenizers", TOKENIZER_MAX_SPLITS);
    }
    bytes source = {};
    bool in_class = false;
    for (const char *c = pattern; *c; c++) {
        if (*c != '\\' || !c[1]) {
            in_class = *c == '[' || (in_class && *c != ']');
            bytes_append(&source, c, 1);
        } else if (*++c == 's') {
            bytes_add(&source, in_class ? SPACES : "[" SPACES "]");
        } else if (*c == 'S' && !in_class) {
            bytes_add(&source, "[^" SPACES "]");
        } else {
            bytes_append(&source, c - 1, 2);
        }
    }
    int code;
    size_t offset;
    pcre2_code *split = pcre2_compile(
        (PCRE2_SPTR)bytes_text(&source), source.n,
        PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &code, &offset, nullptr);
    bytes_free(&source);
    if (!split) {
        PCRE2_UCHAR cause[256];
        pcre2_get_error_message(code, cause, sizeof cause);
        return error_set(err, "pre-tokenizer pattern: %s: %s", (char *)cause, pattern);
    }
    pcre2_jit_compile(split, PCRE2_JIT_COMPLETE); /* On failure, PCRE2 uses its interpreter. */
    t->splits[t->split_count++] = split;
    return true;
}

bool tokenizer_add_token(tokenizer *t, added_token token, error_msg *err) {
    if (token.text.n > MAX_ADDED_BYTES ||
        utf8_get_valid_length(token.text.data, token.text.n) < token.text.n) {
        return error_set(err, "added token %d is not UTF-8 of at most %d bytes", token.id,
                         MAX_ADDED_BYTES);
    }
    if (!bpe_add_literal(&t->bpe, token.id, token.text, token.special, err)) return false;
    if (!token.text.n) return true;
    /* `is_plain` indexes the text before normalization, so special tokens are matched there. */
    bool is_normalized = token.normalized && !(token.special && t->nfc);
    bytes text = {};
    if (is_normalized && t->nfc) {
        nfc_append(&text, token.text.data, token.text.n);
    } else {
        bytes_append(&text, token.text.data, token.text.n);
    }
    token.text = (span){text.data, text.n};
    added_token_set *set = is_normalized ? &t->normalized : &t->raw;
    set->has_first_byte[(uint8_t)text.data[0]] = true;
    vec_push(&set->tokens, token);
    return true;
}

static int compare_added_tokens(const void *left, const void *right) {
    span a = ((const added_token *)left)->text, b = ((const added_token *)right)->text;
    int order = memcmp(a.data, b.data, MIN(a.n, b.n));
    return order ? order : (a.n > b.n) - (a.n < b.n);
}

static void sort_added_tokens(added_token_set *set) {
    if (set->tokens.n)
        qsort(set->tokens.items, set->tokens.n, sizeof(added_token), compare_added_tokens);
}

void tokenizer_build_index(tokenizer *t) {
    bpe_build_index(&t->bpe);
    sort_added_tokens(&t->raw);
    sort_added_tokens(&t->normalized);
}

static void free_added_tokens(added_token_set *set) {
    for (size_t i = 0; i < set->tokens.n; i++) free((char *)set->tokens.items[i].text.data);
    vec_free(&set->tokens);
}

void tokenizer_destroy(tokenizer *t) {
    if (!t) return;
    bpe_free(&t->bpe);
    free_added_tokens(&t->raw);
    free_added_tokens(&t->normalized);
    for (int32_t i = 0; i < t->split_count; i++) pcre2_code_free(t->splits[i]);
    vec_free(&t->prefix);
    vec_free(&t->suffix);
    free(t);
}

/* The longest token of `set` that `text` starts with, or nullptr. */
static const added_token *find_longest_added_token(const added_token_set *set, span text) {
    const added_token *tokens = set->tokens.items;
    for (size_t end = set->tokens.n; text.n;) {
        size_t low = 0; /* Find the last token that sorts no later than the text. */
        while (low < end) {
            size_t middle = (low + end) / 2;
            if (compare_added_tokens(&tokens[middle], &(added_token){.text = text}) <= 0) {
                low = middle + 1;
            } else {
                end = middle;
            }
        }
        if (!end) break;
        span candidate = tokens[end - 1].text;
        size_t common_length = 0;
        while (common_length < MIN(candidate.n, text.n) &&
               candidate.data[common_length] == text.data[common_length]) {
            common_length++;
        }
        if (common_length == candidate.n) return &tokens[end - 1];
        text.n = common_length; /* Any shorter match is a prefix of both. */
    }
    return nullptr;
}

/* The byte length of the character at offset `at` (before it, if `backwards`) if it satisfies
 * `predicate`, else 0. */
static size_t get_char_length_if(span text, size_t at, bool backwards, bool (*predicate)(int32_t)) {
    if (at == (backwards ? 0 : text.n)) return 0;
    if (backwards) {
        for (at--; (text.data[at] & 0xc0) == 0x80;) at--;
    }
    int32_t code_point;
    utf8proc_ssize_t width = utf8proc_iterate((const uint8_t *)text.data + at,
                                              (utf8proc_ssize_t)(text.n - at), &code_point);
    return predicate(code_point) ? (size_t)width : 0;
}

static bool is_space(int32_t code_point) {
    utf8proc_category_t category = utf8proc_category(code_point);
    return (code_point >= '\t' && code_point <= '\r') || code_point == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

static bool is_word(int32_t code_point) {
    utf8proc_category_t category = utf8proc_category(code_point);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || code_point == 0x200c || code_point == 0x200d;
}

typedef struct {
    const tokenizer *t;
    span text;
    bool parse_special;
    const char *is_plain; /* [text.n], or nullptr */
    int_vec *ids;
    error_msg *err;
    pcre2_match_data *match;
    pcre2_match_context *match_context;
    bpe_scratch scratch;
    bytes normalized_text;
} encoder;

static bool encode_words(encoder *e, span text, int32_t split_index) {
    if (!text.n) return true;
    if (split_index == e->t->split_count) {
        bpe_encode(&e->t->bpe, text, &e->scratch, e->ids);
        return true;
    }
    size_t at = 0;
    while (at < text.n) {
        int found = pcre2_match(e->t->splits[split_index], (PCRE2_SPTR)text.data, text.n, at,
                                PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, e->match, e->match_context);
        if (found == PCRE2_ERROR_NOMATCH) break;
        if (found == PCRE2_ERROR_NOMEMORY) mem_exit_out_of_memory();
        const size_t *bounds = pcre2_get_ovector_pointer(e->match);
        size_t start = bounds[0], end = bounds[1];
        if (found < 0 || start < at || end <= start) {
            return error_set(e->err,
                             "the pre-tokenizer regex exceeded its match limit on this text");
        }
        if (!encode_words(e, (span){text.data + at, start - at}, split_index + 1) ||
            !encode_words(e, (span){text.data + start, end - start}, split_index + 1)) {
            return false;
        }
        at = end;
    }
    return encode_words(e, (span){text.data + at, text.n - at}, split_index + 1);
}

static bool may_match(const encoder *e, const added_token *token, span text, size_t at) {
    if (token->single_word && (get_char_length_if(text, at, true, is_word) ||
                               get_char_length_if(text, at + token->text.n, false, is_word))) {
        return false;
    }
    if (!token->special) return true;
    if (!e->parse_special || !e->is_plain) return e->parse_special;
    return !memchr(e->is_plain + (text.data + at - e->text.data), 1, token->text.n);
}

static bool encode_with_added_tokens(encoder *e, const added_token_set *set, span text);

/* Encodes `text`, which contains no token of `set`. */
static bool encode_segment(encoder *e, const added_token_set *set, span text) {
    if (set == &e->t->normalized || !text.n) return encode_words(e, text, 0);
    if (e->t->nfc) {
        bytes_truncate(&e->normalized_text, 0);
        nfc_append(&e->normalized_text, text.data, text.n);
        text = (span){e->normalized_text.data, e->normalized_text.n};
    }
    return encode_with_added_tokens(e, &e->t->normalized, text);
}

static bool encode_with_added_tokens(encoder *e, const added_token_set *set, span text) {
    size_t encoded_end = 0;
    for (size_t at = 0; at < text.n && set->tokens.n;) {
        const added_token *token =
            set->has_first_byte[(uint8_t)text.data[at]]
                ? find_longest_added_token(set, (span){text.data + at, text.n - at})
                : nullptr;
        if (!token || !may_match(e, token, text, at)) {
            at++;
            continue;
        }
        size_t start = at, width;
        while (token->lstrip && start > encoded_end &&
               (width = get_char_length_if(text, start, true, is_space))) {
            start -= width;
        }
        at += token->text.n;
        while (token->rstrip && (width = get_char_length_if(text, at, false, is_space)))
            at += width;
        if (!encode_segment(e, set, (span){text.data + encoded_end, start - encoded_end}))
            return false;
        vec_push(e->ids, token->id);
        encoded_end = at;
    }
    return encode_segment(e, set, (span){text.data + encoded_end, text.n - encoded_end});
}

static bool encode_text(encoder *e) {
    if (e->text.n > MAX_TEXT_BYTES) return error_set(e->err, "the text exceeds the limit of 1 GiB");
    size_t valid_length = utf8_get_valid_length(e->text.data, e->text.n);
    if (valid_length < e->text.n)
        return error_set(e->err, "the text is not UTF-8 at byte %zu", valid_length);
    if (!valid_length) return true;
    e->match = mem_require(pcre2_match_data_create(1, nullptr));
    e->match_context = mem_require(pcre2_match_context_create(nullptr));
    /* Patterns of real tokenizers backtrack over a run of spaces only a few times. */
    pcre2_set_match_limit(e->match_context, (uint32_t)MIN(10000 + 32 * e->text.n, UINT32_MAX));
    bool ok = encode_with_added_tokens(e, &e->t->raw, e->text);
    pcre2_match_data_free(e->match);
    pcre2_match_context_free(e->match_context);
    bpe_scratch_free(&e->scratch);
    bytes_free(&e->normalized_text);
    return ok;
}

bool tokenizer_encode(const tokenizer *t, const char *text, size_t n, int flags, int_vec *ids,
                      error_msg *err) {
    encoder e = {t, {text, n}, flags & TOKENIZE_PARSE_SPECIAL, .ids = ids, .err = err};
    if (flags & TOKENIZE_ADD_SPECIAL) vec_append(ids, t->prefix.items, t->prefix.n);
    if (!encode_text(&e)) return false;
    if (flags & TOKENIZE_ADD_SPECIAL) vec_append(ids, t->suffix.items, t->suffix.n);
    return true;
}

bool tokenizer_encode_mixed(const tokenizer *t, const char *text, size_t n, const char *is_plain,
                            int_vec *ids, error_msg *err) {
    return encode_text(&(encoder){t, {text, n}, true, is_plain, ids, err});
}

int32_t tokenizer_get_vocab_size(const tokenizer *t) {
    return (int32_t)t->bpe.tokens.n;
}

const char *tokenizer_get_piece(const tokenizer *t, int32_t id, size_t *n) {
    span piece =
        id >= 0 && id < tokenizer_get_vocab_size(t) ? bpe_get_piece(&t->bpe, id) : (span){"", 0};
    *n = piece.n;
    return piece.data;
}

bool tokenizer_is_special(const tokenizer *t, int32_t id) {
    return id >= 0 && id < tokenizer_get_vocab_size(t) && t->bpe.tokens.items[id].is_special;
}

int32_t tokenizer_find_token(const tokenizer *t, const char *piece) {
    span text = {piece, strlen(piece)};
    const added_token_set *sets[] = {&t->raw, &t->normalized};
    for (size_t i = 0; i < COUNT_OF(sets); i++) {
        const added_token *token = find_longest_added_token(sets[i], text);
        if (token && token->text.n == text.n) return token->id;
    }
    return bpe_find_token(&t->bpe, text);
}

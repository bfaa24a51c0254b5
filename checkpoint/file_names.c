#include "checkpoint/file_names.h"

#include <ctype.h>

#include "base/mem.h"

#define EXTENSION ".gguf"
#define PART_PATTERN "-00000-of-00000"
#define DEFAULT_QUANT "Q4_K_M"

bool file_name_has_suffix(const char *name, const char *suffix) {
    size_t length = strlen(name), suffix_length = strlen(suffix);
    return length >= suffix_length && strcasecmp(name + length - suffix_length, suffix) == 0;
}

bool file_name_is_safe_relative(const char *name) {
    for (const char *part = name;; part++) {
        size_t length = strcspn(part, "/");
        if (length <= 2 && strspn(part, ".") == length) return false; /* "", "." or ".." */
        part += length;
        if (!*part) return true;
    }
}

gguf_name gguf_name_parse(const char *name) {
    if (!file_name_has_suffix(name, EXTENSION)) return (gguf_name){};
    gguf_name unsplit = {strlen(name) - strlen(EXTENSION)};
    size_t pattern_length = strlen(PART_PATTERN);
    if (unsplit.stem_length <= pattern_length) return unsplit;
    const char *tail = name + unsplit.stem_length - pattern_length;
    for (size_t i = 0; i < pattern_length; i++)
        if ((isdigit((unsigned char)tail[i]) ? '0' : tail[i]) != PART_PATTERN[i]) return unsplit;
    return (gguf_name){unsplit.stem_length - pattern_length, (int32_t)strtol(tail + 1, nullptr, 10),
                       (int32_t)strtol(tail + 10, nullptr, 10)};
}

char *gguf_name_format_part(const char *name, int32_t part) {
    size_t stem_length = gguf_name_parse(name).stem_length;
    return mem_format("%.*s-%05d%s", (int)stem_length, name, part,
                      name + stem_length + strlen("-00000"));
}

/* In order of preference. */
typedef enum { RANK_MODEL, RANK_MAYBE_SIDECAR, RANK_EXCLUDED } file_rank;

static bool is_first_part(const char *name) {
    gguf_name parts = gguf_name_parse(name);
    return parts.stem_length && parts.part <= 1;
}

/* llama.cpp names an auxiliary (sidecar) file KEYWORD-MODEL.gguf. Elsewhere in a name the keyword
 * may also describe a full model, as in MODEL-MTP-Q8_0.gguf. */
static file_rank rank_file(const char *name, bool selects_dflash) {
    static const char *const KEYWORDS[] = {"mtp", "dflash", "eagle3", "dspark", "imatrix"};
    if (!is_first_part(name) || strcasestr(name, "mmproj")) return RANK_EXCLUDED;
    if (selects_dflash) return strcasestr(name, "dflash") ? RANK_MODEL : RANK_EXCLUDED;
    const char *base_name = basename(name);
    file_rank rank = RANK_MODEL;
    for (size_t i = 0; i < COUNT_OF(KEYWORDS); i++) {
        size_t length = strlen(KEYWORDS[i]);
        if (strncasecmp(base_name, KEYWORDS[i], length) == 0 &&
            !isalnum((unsigned char)base_name[length]))
            return RANK_EXCLUDED;
        if (strcasestr(name, KEYWORDS[i])) rank = RANK_MAYBE_SIDECAR;
    }
    return rank;
}

static bool has_rank(const cJSON *files, file_rank rank, bool selects_dflash) {
    for (const cJSON *file = files->child; file; file = file->next)
        if (rank_file(file->string, selects_dflash) == rank) return true;
    return false;
}

static bool has_quant(const char *name, const char *quant) {
    size_t stem_length = gguf_name_parse(name).stem_length, length = strlen(quant);
    return length <= stem_length && strncasecmp(name + stem_length - length, quant, length) == 0 &&
           (length == stem_length || !isalnum((unsigned char)name[stem_length - length - 1]));
}

/* Some repositories contain one model both as a single file and split. */
static bool has_same_stem(const char *a, const char *b) {
    size_t length = gguf_name_parse(a).stem_length;
    return length == gguf_name_parse(b).stem_length && strncmp(a, b, length) == 0;
}

const char *gguf_name_select(const cJSON *files, const char *quant, bool is_draft, error_msg *err) {
    if (quant && is_first_part(quant) && json_get(files, quant))
        return json_get(files, quant)->string;
    bool selects_dflash = is_draft && has_rank(files, RANK_MODEL, true);
    const char *requested = quant ? quant : DEFAULT_QUANT, *selected = nullptr, *last = nullptr;
    int32_t model_count = 0, match_count = 0;
    bytes candidates = {}, matches = {};
    for (file_rank rank = RANK_MODEL; rank < RANK_EXCLUDED && !selected; rank++) {
        for (const cJSON *file = files->child; file; file = file->next) {
            if (rank_file(file->string, selects_dflash) != rank) continue;
            last = file->string;
            bytes_printf(&candidates, "%s%s", model_count++ ? ", " : "", last);
            if (!has_quant(last, requested) || (selected && has_same_stem(selected, last)))
                continue;
            selected = last;
            bytes_printf(&matches, "%s%s", match_count++ ? ", " : "", last);
        }
        if (quant || model_count != 1) continue;
        selected = last;
        break;
    }
    if (model_count == 0)
        error_format(err, "has no GGUF file of a model");
    else if (!selected)
        error_format(err, "has no %s file; after a colon, name one of: %s", requested,
                     candidates.data);
    if (match_count > 1) {
        error_format(err, "has several %s files; after a colon, name one of: %s", requested,
                     matches.data);
        selected = nullptr;
    }
    bytes_free(&candidates);
    bytes_free(&matches);
    return selected;
}

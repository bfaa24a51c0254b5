#include "base/command_line.h"

#include <string.h>

#include "base/bytes.h"

static void append_shell_word(bytes *line, const char *word) {
    static const char SAFE_CHARACTERS[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
                                          "0123456789-_=+/.,:@%";
    const char *scheme_end = strstr(word, "://"), *host = scheme_end ? scheme_end + 3 : nullptr;
    const char *at_sign = host ? memrchr(host, '@', strcspn(host, "/")) : nullptr;
    bool is_safe = *word && !word[strspn(word, SAFE_CHARACTERS)];
    if (!is_safe) bytes_add(line, "'");
    for (const char *c = word; *c; c++) {
        if (at_sign && c >= host && c <= at_sign) continue;
        if (*c == '\'') bytes_add(line, "'\\'");
        bytes_append(line, c, 1);
    }
    if (!is_safe) bytes_add(line, "'");
}

char *command_line_format(char *const *words, size_t word_count) {
    bytes line = {};
    for (size_t i = 0; i < word_count; i++) {
        if (i) bytes_add(&line, " ");
        append_shell_word(&line, words[i]);
    }
    return line.data;
}

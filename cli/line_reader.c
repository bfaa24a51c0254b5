#include "cli/line_reader.h"

#include <errno.h>
#include <histedit.h>
#include <locale.h>
#include <poll.h>
#include <unistd.h>

#include "base/bytes.h"
#include "base/mem.h"

constexpr int PASTE_TIMEOUT_MS = 10; /* Input that follows a line this quickly is a paste. */
#define BOM "\xef\xbb\xbf"

struct line_reader {
    EditLine *editor; /* nullptr unless stdin is a terminal */
    History *history;
    char *line; /* getline's buffer */
    size_t capacity;
    bytes message;
};

static const char *get_prompt(EditLine *editor) {
    line_reader *r;
    el_get(editor, EL_CLIENTDATA, &r);
    return r->message.n ? "  " : "> ";
}

line_reader *line_reader_create(void) {
    line_reader *r = mem_alloc(1, sizeof *r);
    if (!isatty(STDIN_FILENO)) return r;
    setlocale(LC_CTYPE, "C.UTF-8"); /* libedit drops what the locale cannot decode. */
    r->editor = mem_require(el_init("gallop", stdin, stderr, stderr));
    r->history = mem_require(history_init());
    history(r->history, &(HistEvent){}, H_SETSIZE, 1000);
    el_set(r->editor, EL_CLIENTDATA, r);
    el_set(r->editor, EL_EDITOR, "emacs");
    el_set(r->editor, EL_BIND, "\t", "ed-insert", nullptr);
    el_set(r->editor, EL_SIGNAL, 1);
    el_set(r->editor, EL_PROMPT, get_prompt);
    el_set(r->editor, EL_HIST, history, r->history);
    el_source(r->editor, nullptr);
    return r;
}

void line_reader_destroy(line_reader *r) {
    if (r->editor) el_end(r->editor);
    if (r->history) history_end(r->history);
    free(r->line);
    bytes_free(&r->message);
    free(r);
}

static const char *read_line(line_reader *r) {
    errno = 0;
    if (r->editor) return el_gets(r->editor, &(int){});
    if (getline(&r->line, &r->capacity, stdin) < 0) {
        if (errno == ENOMEM) mem_exit_out_of_memory();
        return nullptr;
    }
    return r->line + (strncmp(r->line, BOM, strlen(BOM)) == 0 ? strlen(BOM) : 0);
}

/* In canonical mode poll does not report an unterminated last line, so this polls in raw mode. */
static bool is_pasting(line_reader *r) {
    if (!r->editor) return false;
    el_set(r->editor, EL_PREP_TERM, 1);
    bool has_more = poll(&(struct pollfd){STDIN_FILENO, POLLIN}, 1, PASTE_TIMEOUT_MS) > 0;
    if (!has_more) el_set(r->editor, EL_PREP_TERM, 0);
    return has_more;
}

/* NOLINTBEGIN(clang-analyzer-unix.Malloc): getline's buffer stays in r->line until the end. */
const char *line_reader_read_message(line_reader *r) {
    bytes *message = &r->message;
    bytes_truncate(message, 0);
    for (;;) {
        const char *line = read_line(r);
        if (!line) {
            bool is_interrupted = errno == EINTR;
            if (r->editor) fputc('\n', stderr);
            if (is_interrupted || !message->n) return is_interrupted ? "" : nullptr;
            bytes_truncate(message, message->n - 1);
            break;
        }
        size_t n = strlen(line);
        while (n && (line[n - 1] == '\n' || line[n - 1] == '\r')) n--;
        bool is_pasted = is_pasting(r), has_continuation = !is_pasted && n && line[n - 1] == '\\';
        bytes_append(message, line, n - has_continuation);
        if (!is_pasted && !has_continuation) break;
        bytes_add(message, "\n");
    }
    if (r->editor && message->n) history(r->history, &(HistEvent){}, H_ENTER, message->data);
    return bytes_text(message);
}
/* NOLINTEND(clang-analyzer-unix.Malloc) */

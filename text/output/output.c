#include "text/output/output.h"

#include "text/output/scan.h"

enum {
    START,
    BEFORE_REASONING,
    REASONING,
    AFTER_REASONING,
    FIRST_TEXT,
    TEXT,
    CALL,
    AFTER_CALL,
    ENDED
};

static const char REPLACEMENT_CHARACTER[] = "\xef\xbf\xbd";

static size_t get_trimmed_length(const char *text, size_t n) {
    while (n && scan_is_space(text[n - 1])) n--;
    return n;
}

static bool ends_with(const bytes *text, const char *tag) {
    size_t n = get_trimmed_length(text->data, text->n), tag_length = strlen(tag);
    return n >= tag_length && !memcmp(text->data + n - tag_length, tag, tag_length);
}

thinking_mode output_detect_thinking_mode(const char *template_source, const bytes *prompt) {
    if (!strstr(template_source, THINK_OPEN) && !strstr(template_source, THINK_CLOSE)) {
        return THINKING_OFF;
    }
    if (ends_with(prompt, THINK_OPEN)) return THINKING_OPEN;
    return ends_with(prompt, THINK_CLOSE) ? THINKING_OFF : THINKING_MAY_OPEN;
}

static output_part *get_last_part(output *o) {
    return &o->parts.items[o->parts.n - 1];
}

static void emit_text(output *o, part_kind kind, const char *text, size_t n) {
    if (n == 0) return;
    if (!o->parts.n || get_last_part(o)->kind != kind) vec_push(&o->parts, (output_part){kind});
    bytes_append(&get_last_part(o)->text, text, n);
}

static void flush_whitespace(output *o, part_kind kind) {
    emit_text(o, kind, o->pending_whitespace.data, o->pending_whitespace.n);
    bytes_truncate(&o->pending_whitespace, 0);
}

/* Emits `text` except its trailing whitespace, which is buffered in o->pending_whitespace. */
static void emit_trimmed(output *o, part_kind kind, const char *text, size_t n) {
    size_t trimmed_length = get_trimmed_length(text, n);
    if (trimmed_length) flush_whitespace(o, kind);
    emit_text(o, kind, text, trimmed_length);
    bytes_append(&o->pending_whitespace, text + trimmed_length, n - trimmed_length);
}

static void remove_prefix(bytes *b, size_t n) {
    if (n == 0) return;
    memmove(b->data, b->data + n, b->n - n);
    bytes_truncate(b, b->n - n);
}

/* Each parse_ function consumes as much as it can of o->pending_text, which is not empty, and
 * returns whether parsing can continue without more input. */

static bool set_state(output *o, int32_t state) {
    o->state = state;
    return true;
}

/* Matches `tag` after any leading whitespace, without consuming either. */
static prefix_match peek_tag(const output *o, const char *tag, size_t *whitespace_length) {
    *whitespace_length = strspn(o->pending_text.data, SCAN_WHITESPACE);
    /* The limit prevents quadratic rescanning of a response that contains only whitespace. */
    if (*whitespace_length > 64) return PREFIX_MISMATCH;
    return scan_match_prefix(o->pending_text.data + *whitespace_length,
                             o->pending_text.n - *whitespace_length, tag);
}

static bool parse_start(output *o) {
    if (o->rules.thinking == THINKING_OFF) return set_state(o, FIRST_TEXT);
    if (o->rules.thinking == THINKING_OPEN) return set_state(o, BEFORE_REASONING);
    size_t whitespace_length;
    prefix_match open_match = peek_tag(o, THINK_OPEN, &whitespace_length);
    if (open_match != PREFIX_FULL) return open_match == PREFIX_MISMATCH && set_state(o, FIRST_TEXT);
    remove_prefix(&o->pending_text, whitespace_length + strlen(THINK_OPEN));
    return set_state(o, BEFORE_REASONING);
}

static bool skip_and_set_state(output *o, const char *skipped, int32_t state) {
    remove_prefix(&o->pending_text, strspn(o->pending_text.data, skipped));
    return o->pending_text.n && set_state(o, state);
}

static bool parse_reasoning(output *o) {
    scan_result end =
        scan_find_first(o->pending_text.data, o->pending_text.n, (const char *[]){THINK_CLOSE}, 1);
    emit_trimmed(o, PART_REASONING, o->pending_text.data, end.safe_length);
    remove_prefix(&o->pending_text, end.safe_length + (end.found ? strlen(THINK_CLOSE) : 0));
    if (end.found) bytes_truncate(&o->pending_whitespace, 0);
    return end.found && set_state(o, AFTER_REASONING);
}

static bool parse_first_text(output *o) {
    tool_format format = o->rules.tool_format;
    o->parses_call_tags = format == TOOLS_JSON || format == TOOLS_XML;
    if (format != TOOLS_LLAMA && !(o->parses_call_tags && o->rules.text_is_json))
        return set_state(o, TEXT);
    size_t whitespace_length;
    prefix_match open_match =
        peek_tag(o, o->parses_call_tags ? TOOL_CALL_OPEN : "{", &whitespace_length);
    o->parses_call_tags &= open_match == PREFIX_FULL;
    if (open_match == PREFIX_PARTIAL) return false;
    return set_state(o, open_match == PREFIX_FULL && format == TOOLS_LLAMA ? CALL : TEXT);
}

static bool parse_text(output *o) {
    const output_rules *rules = &o->rules;
    bool has_tag = o->parses_call_tags;
    scan_result tag = scan_find_first(o->pending_text.data, o->pending_text.n,
                                      (const char *[]){TOOL_CALL_OPEN}, has_tag);
    size_t tag_end = tag.found ? tag.safe_length + strlen(TOOL_CALL_OPEN) : o->pending_text.n;
    scan_result stop =
        scan_find_first(o->pending_text.data, tag_end, rules->stops, rules->stop_count);
    if (stop.found) {
        flush_whitespace(o, PART_TEXT);
        emit_text(o, PART_TEXT, o->pending_text.data,
                  stop.safe_length + (rules->keeps_stop ? strlen(stop.found) : 0));
        o->stop = stop.found;
        return set_state(o, ENDED);
    }
    size_t safe_length = tag.found ? tag.safe_length : MIN(tag.safe_length, stop.safe_length);
    (has_tag ? emit_trimmed : emit_text)(o, PART_TEXT, o->pending_text.data, safe_length);
    remove_prefix(&o->pending_text, tag.found ? tag_end : safe_length);
    if (tag.found) bytes_add(&o->candidate_call, TOOL_CALL_OPEN);
    return tag.found && set_state(o, CALL);
}

/* Backtracks when a candidate tool call has no name: emits its opening tag as text and parses
 * the rest again for stop strings and tags. */
static bool reject_call(output *o) {
    size_t tag_length = o->rules.tool_format == TOOLS_LLAMA ? 0 : strlen(TOOL_CALL_OPEN);
    bytes_append(&o->candidate_call, o->pending_text.data, o->pending_text.n);
    emit_trimmed(o, PART_TEXT, o->candidate_call.data, tag_length);
    bytes_truncate(&o->pending_text, 0);
    bytes_append(&o->pending_text, o->candidate_call.data + tag_length,
                 o->candidate_call.n - tag_length);
    bytes_truncate(&o->candidate_call, 0);
    tool_call_reset(&o->call);
    return set_state(o, TEXT);
}

static bool parse_call(output *o) {
    tool_call *call = &o->call;
    call->format = o->rules.tool_format;
    call->tools = o->rules.tools;
    size_t consumed_length;
    bool has_ended =
        tool_call_feed(call, o->pending_text.data, o->pending_text.n, &consumed_length);
    if (!call->name) bytes_append(&o->candidate_call, o->pending_text.data, consumed_length);
    remove_prefix(&o->pending_text, consumed_length);
    if (!call->name) return has_ended && reject_call(o);
    if (!o->call_is_open) {
        vec_push(&o->parts, (output_part){PART_CALL, mem_strdup(call->name)});
        o->call_count++;
        bytes_truncate(&o->pending_whitespace, 0);
        bytes_truncate(&o->candidate_call, 0);
    }
    emit_text(o, PART_CALL, call->arguments.data, call->arguments.n);
    bytes_truncate(&call->arguments, 0);
    o->call_is_open = !has_ended;
    if (!has_ended) return false;
    if (!get_last_part(o)->text.n) bytes_add(&get_last_part(o)->text, "{}");
    tool_call_reset(call);
    return set_state(o, o->rules.has_one_call ? ENDED : AFTER_CALL);
}

static bool parse_after_call(output *o) {
    if (!skip_and_set_state(o, SCAN_WHITESPACE ";}", AFTER_CALL)) return false;
    prefix_match close_match =
        scan_match_prefix(o->pending_text.data, o->pending_text.n, TOOL_CALL_CLOSE);
    if (close_match == PREFIX_FULL) remove_prefix(&o->pending_text, strlen(TOOL_CALL_CLOSE));
    return close_match == PREFIX_FULL ||
           (close_match == PREFIX_MISMATCH && set_state(o, FIRST_TEXT));
}

static bool parse_next(output *o) {
    switch (o->state) {
    case START: return parse_start(o);
    case BEFORE_REASONING: return skip_and_set_state(o, SCAN_WHITESPACE, REASONING);
    case REASONING: return parse_reasoning(o);
    case AFTER_REASONING: return skip_and_set_state(o, "\r\n", FIRST_TEXT);
    case FIRST_TEXT: return parse_first_text(o);
    case TEXT: return parse_text(o);
    case CALL: return parse_call(o);
    case AFTER_CALL: return parse_after_call(o);
    default: return false;
    }
}

static void parse_pending_text(output *o) {
    while (o->pending_text.n && parse_next(o)) {
    }
}

/* Length of the maximal subpart (the longest prefix of a valid sequence) at the start of invalid
 * UTF-8. Unicode recommends one U+FFFD per maximal subpart, as Python and Hugging Face's
 * decoders do. */
static size_t get_maximal_subpart_length(const char *data, size_t n) {
    for (size_t length = MIN(n, 3); length > 0; length--) {
        for (int high = 0; high < 2; high++) {
            char padded[4];
            memset(padded, high ? 0xbf : 0x80, sizeof padded);
            if (utf8_get_valid_length(memcpy(padded, data, length), sizeof padded)) return length;
        }
    }
    return 0;
}

bool output_feed(output *o, const char *data, size_t n) {
    bytes *partial_character = &o->partial_character;
    bytes_append(partial_character, data, n);
    size_t at = 0;
    while (at < partial_character->n) {
        size_t valid_length =
            utf8_get_valid_length(partial_character->data + at, partial_character->n - at);
        bytes_append(&o->pending_text, partial_character->data + at, valid_length);
        at += valid_length;
        size_t subpart_length =
            get_maximal_subpart_length(partial_character->data + at, partial_character->n - at);
        if (at + subpart_length == partial_character->n) break;
        bytes_add(&o->pending_text, REPLACEMENT_CHARACTER);
        at += MAX(subpart_length, 1);
    }
    remove_prefix(partial_character, at);
    parse_pending_text(o);
    return o->state != ENDED;
}

void output_finish(output *o) {
    if (o->partial_character.n) bytes_add(&o->pending_text, REPLACEMENT_CHARACTER);
    parse_pending_text(o);
    if (o->state == START || o->state == FIRST_TEXT) set_state(o, TEXT);
    parse_pending_text(o);
    while (o->state == CALL && !o->call_is_open && reject_call(o)) parse_pending_text(o);
    if (o->state == REASONING)
        emit_trimmed(o, PART_REASONING, o->pending_text.data, o->pending_text.n);
    if (o->state == TEXT) {
        flush_whitespace(o, PART_TEXT);
        emit_text(o, PART_TEXT, o->pending_text.data, o->pending_text.n);
    }
    o->state = ENDED;
}

bool output_is_reasoning(const output *o) {
    return o->state == BEFORE_REASONING || o->state == REASONING ||
           (o->state == START && o->rules.thinking == THINKING_OPEN);
}

bool output_is_parsed_tag(const output *o, const char *piece, size_t n) {
    bool is_think = scan_match_prefix(piece, n, THINK_OPEN) == PREFIX_FULL ||
                    scan_match_prefix(piece, n, THINK_CLOSE) == PREFIX_FULL;
    return is_think ? o->rules.thinking != THINKING_OFF
                    : o->rules.tool_format != TOOLS_NONE &&
                          scan_match_prefix(piece, n, TOOL_CALL_OPEN) == PREFIX_FULL;
}

bool output_join_parts(const output *o, part_kind kind, bytes *out) {
    bool has_any = false;
    for (size_t i = 0; i < o->parts.n; i++) {
        const output_part *part = &o->parts.items[i];
        if (part->kind != kind) continue;
        bytes_append(out, part->text.data, part->text.n);
        has_any = true;
    }
    return has_any;
}

void output_free(output *o) {
    for (size_t i = 0; i < o->parts.n; i++) {
        free(o->parts.items[i].name);
        bytes_free(&o->parts.items[i].text);
    }
    vec_free(&o->parts);
    bytes_free(&o->partial_character);
    bytes_free(&o->pending_text);
    bytes_free(&o->pending_whitespace);
    bytes_free(&o->candidate_call);
    tool_call_reset(&o->call);
}

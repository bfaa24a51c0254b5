/* gallop chat: a conversation in the terminal. Responses go to stdout, everything else to
 * stderr. */
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/line_reader.h"
#include "cli/setup.h"
#include "server/random_id.h"
#include "server/request.h"

typedef struct {
    const char *system;
    double temperature; /* negative: the model's default */
    int32_t seed;       /* negative: a random seed per response */
    int32_t max_tokens;
    bool no_think;
} chat_options;

#define FIELD(name) offsetof(chat_options, name)

static const option OPTIONS[] = {
    {"--system", OPTION_TEXT, FIELD(system), "TEXT", "A system message"},
    {"--temperature", OPTION_REAL, FIELD(temperature), "T", "0 is greedy (default: the model's)", 0,
     100},
    {"--seed", OPTION_INT, FIELD(seed), "N", "Sampling seed, for reproducible responses", 0,
     INT32_MAX},
    {"--max-new-tokens --max-tokens", OPTION_INT, FIELD(max_tokens), "N",
     "Maximum tokens per response (default: the rest of the context)", 1, INT32_MAX},
    {"--no-think", OPTION_FLAG, FIELD(no_think), nullptr, "Request responses without reasoning"},
    {},
};

static const char HELP[] = "/clear starts again, /think and /no_think switch reasoning, /exit or "
                           "Ctrl-D leaves.\nCtrl-C stops a reply. End a line with \\ to go on.\n";

typedef struct {
    chat_options options;
    engine *engine;
    model_text *text;
    cJSON *messages;
    cJSON *variables; /* for the template */
} chat;

static pthread_t main_thread;
static sem_t event_semaphore; /* posted on new output and on SIGINT */
static volatile sig_atomic_t is_interrupted;

static void on_interrupt(int number) {
    /* Only a signal delivered to the main thread interrupts its read from the terminal. */
    if (!pthread_equal(pthread_self(), main_thread)) pthread_kill(main_thread, number);
    is_interrupted = 1;
    sem_post(&event_semaphore);
}

/* Passes output from the engine thread to the main thread. */
typedef struct {
    const tokenizer *tokenizer;
    pthread_mutex_t lock;
    bytes unread;
    double first_token_s, last_token_s;
    bool has_ended;
    generation_summary summary;
    error_msg failure;
} output_queue;

static bool on_token(void *context, const generation_token *token) {
    output_queue *queue = context;
    size_t n;
    const char *piece = tokenizer_get_piece(queue->tokenizer, token->token, &n);
    bool is_printed = !token->is_stop && !tokenizer_is_special(queue->tokenizer, token->token);
    pthread_mutex_lock(&queue->lock);
    bytes_append(&queue->unread, piece, is_printed ? n : 0);
    queue->last_token_s = clock_get_seconds();
    if (queue->first_token_s == 0) queue->first_token_s = queue->last_token_s;
    pthread_mutex_unlock(&queue->lock);
    return true;
}

static void on_step(void *, const generation_summary *) {
    sem_post(&event_semaphore);
}

static void on_finish(void *context, const generation_summary *summary) {
    output_queue *queue = context;
    pthread_mutex_lock(&queue->lock);
    queue->summary = *summary;
    if (summary->reason == FINISH_FAILED) error_format(&queue->failure, "%s", summary->error);
    queue->has_ended = true;
    pthread_mutex_unlock(&queue->lock);
    sem_post(&event_semaphore);
}

/* On a terminal, dims reasoning text and removes C0 and C1 control characters, which could form
 * escape sequences. */
static void print_text(const char *text, size_t n, bool is_reasoning) {
    FILE *out = is_reasoning ? stderr : stdout;
    bool is_terminal = isatty(fileno(out));
    bytes printed = {};
    bytes_add(&printed, is_terminal && is_reasoning ? "\033[2m" : "");
    for (size_t i = 0; i < n; i++) {
        uint8_t byte = (uint8_t)text[i];
        if (is_terminal && byte == 0xc2 && (uint8_t)text[i + 1] < 0xa0) {
            i++;
        } else if (!is_terminal || byte == '\n' || byte == '\t' || (byte >= ' ' && byte != 0x7f)) {
            bytes_append(&printed, &byte, 1);
        }
    }
    bytes_add(&printed, is_terminal && is_reasoning ? "\033[0m" : "");
    fwrite(printed.data, 1, printed.n, out);
    fflush(out);
    bytes_free(&printed);
}

typedef struct {
    size_t part, offset;
} output_cursor;

static void print_new_text(const output *o, output_cursor *printed) {
    for (; printed->part < o->parts.n; *printed = (output_cursor){printed->part + 1}) {
        const output_part *part = &o->parts.items[printed->part];
        bool is_reasoning = part->kind == PART_REASONING;
        print_text(part->text.data + printed->offset, part->text.n - printed->offset, is_reasoning);
        printed->offset = part->text.n;
        if (printed->part + 1 == o->parts.n) break;
        print_text("\n\n", 2, is_reasoning);
    }
}

static void stream_response(chat *c, uint64_t id, output_queue *queue, output *o) {
    output_cursor printed = {};
    for (bool has_ended = false; !has_ended;) {
        sem_wait(&event_semaphore);
        if (is_interrupted || ferror(stdout)) engine_cancel(c->engine, id);
        pthread_mutex_lock(&queue->lock);
        output_feed(o, queue->unread.data, queue->unread.n);
        bytes_truncate(&queue->unread, 0);
        has_ended = queue->has_ended;
        pthread_mutex_unlock(&queue->lock);
        if (has_ended) output_finish(o);
        print_new_text(o, &printed);
    }
    print_text("\n", 1, false);
}

static void print_timing(const output_queue *queue, double submit_s) {
    const generation_summary *s = &queue->summary;
    bytes line = {};
    bytes_printf(&line, "[%d token%s", s->output_token_count,
                 s->output_token_count == 1 ? "" : "s");
    if (s->output_token_count)
        bytes_printf(&line, ", first in %.0f ms", 1e3 * (queue->first_token_s - submit_s));
    if (s->output_token_count > 1) {
        bytes_printf(&line, ", %.1f tok/s",
                     (s->output_token_count - 1) / (queue->last_token_s - queue->first_token_s));
    }
    if (s->round_count)
        bytes_printf(&line, ", %.2f tokens per step",
                     (s->output_token_count - 1.0) / s->round_count);
    bytes_add(&line, s->reason == FINISH_LENGTH      ? "; cut off at the limit]\n"
                     : s->reason == FINISH_CANCELLED ? "; stopped]\n"
                                                     : "]\n");
    print_text(line.data, line.n, true);
    bytes_free(&line);
}

static cJSON *add_message(chat *c, const char *role, const char *content) {
    cJSON *message = cJSON_CreateObject();
    cJSON_AddStringToObject(message, "role", role);
    cJSON_AddStringToObject(message, "content", content);
    cJSON_AddItemToArray(c->messages, message);
    return message;
}

static void append_response(chat *c, const output *o) {
    bytes text = {}, reasoning = {};
    output_join_parts(o, PART_TEXT, &text);
    cJSON *message = add_message(c, "assistant", bytes_text(&text));
    if (output_join_parts(o, PART_REASONING, &reasoning)) {
        cJSON_AddStringToObject(message, "reasoning_content", bytes_text(&reasoning));
    }
    bytes_free(&text);
    bytes_free(&reasoning);
}

static bool submit_prompt(chat *c, const int_vec *ids, output_queue *queue, uint64_t *id,
                          error_msg *err) {
    const model_text *text = c->text;
    const chat_options *options = &c->options;
    int32_t context = engine_get_info(c->engine)->max_seq_len;
    if (ids->n >= (size_t)context) {
        return error_set(err,
                         "the conversation is %zu tokens, and the context %d: /clear starts again",
                         ids->n, context);
    }
    generation_request g = {
        .prompt = ids->items,
        .prompt_token_count = (int32_t)ids->n,
        .max_tokens = MIN(options->max_tokens, context - (int32_t)ids->n),
        .stop_ids = text->eos_ids.items,
        .stop_id_count = (int32_t)text->eos_ids.n,
        .seed = options->seed < 0 ? random_u64() : (uint64_t)options->seed,
        .temperature = options->temperature < 0 ? text->temperature : (float)options->temperature,
        .top_p = text->top_p,
        .min_p = text->min_p,
        .top_k = text->top_k,
        .repetition_penalty = text->repetition_penalty,
        .top_logprob_count = -1,
        .callbacks = {queue, on_token, on_step, on_finish},
    };
    return engine_submit(c->engine, &g, 1, id, err) == SUBMIT_OK;
}

/* On failure the conversation is unchanged. */
static bool run_turn(chat *c, const char *user_text, error_msg *err) {
    double submit_s = clock_get_seconds();
    cJSON *message = add_message(c, "user", user_text);
    chat_input input = {c->messages, .variables = c->variables, .add_generation_prompt = true};
    bytes rendered = {};
    int_vec ids = {};
    output_queue queue = {c->text->tokenizer, PTHREAD_MUTEX_INITIALIZER};
    output o = {};
    uint64_t id;
    is_interrupted = 0;
    bool ok = model_text_encode_chat(c->text, &input, &rendered, &ids, err) &&
              submit_prompt(c, &ids, &queue, &id, err);
    if (ok) {
        o.rules.thinking =
            output_detect_thinking_mode(model_text_get_template_source(c->text), &rendered);
        stream_response(c, id, &queue, &o);
        ok = queue.summary.reason != FINISH_FAILED || error_set(err, "%s", queue.failure.text);
    }
    if (ok) {
        append_response(c, &o);
        print_timing(&queue, submit_s);
    } else {
        cJSON_Delete(cJSON_DetachItemViaPointer(c->messages, message));
    }
    output_free(&o);
    bytes_free(&queue.unread);
    bytes_free(&rendered);
    vec_free(&ids);
    return ok;
}

static void reset_conversation(chat *c) {
    cJSON_Delete(c->messages);
    c->messages = cJSON_CreateArray();
    if (c->options.system) add_message(c, "system", c->options.system);
}

static void set_thinking(chat *c, bool is_on) {
    cJSON_DeleteItemFromObject(c->variables, "enable_thinking");
    cJSON_AddBoolToObject(c->variables, "enable_thinking", is_on);
}

/* In interactive mode only an engine failure ends the chat; with piped input, any error does. */
static bool run_chat_loop(chat *c, error_msg *err) {
    line_reader *reader = line_reader_create();
    bool is_interactive = isatty(STDIN_FILENO), ok = true;
    if (is_interactive) fputs(HELP, stderr);
    for (const char *line;
         ok && (line = line_reader_read_message(reader)) && strcmp(line, "/exit") != 0;) {
        if (strcmp(line, "/clear") == 0) {
            reset_conversation(c);
        } else if (strcmp(line, "/think") == 0 || strcmp(line, "/no_think") == 0) {
            set_thinking(c, strcmp(line, "/think") == 0);
        } else if (strcmp(line, "/help") == 0) {
            fputs(HELP, stderr);
        } else if (*line && !run_turn(c, line, err)) {
            ok = is_interactive && engine_is_healthy(c->engine, err);
            if (ok) log_error("%s", err->text);
        } else if (!is_interactive && (is_interrupted || ferror(stdout))) {
            ok = error_set(err, is_interrupted ? "interrupted" : "cannot write the reply");
        }
    }
    line_reader_destroy(reader);
    return ok;
}

int command_chat(int argc, char **argv) {
    model_setup setup = {};
    chat c = {.options = {.temperature = -1, .seed = -1, .max_tokens = INT32_MAX}};
    const option_group groups[] = {{"Chat", OPTIONS, &c.options}, setup_get_option_group(&setup)};
    parse_result parsed = options_parse("Chats with MODEL. From a pipe, each line is one message.",
                                        groups, COUNT_OF(groups), argc, argv);
    if (parsed != PARSE_OK) return parsed == PARSE_HELP_PRINTED ? EXIT_SUCCESS : EXIT_USAGE;
    if (!setup.engine.max_running) setup.engine.max_running = 1;

    error_msg err;
    bool ok =
        setup_resolve(&setup, HUB_ALL_FILES, &err) &&
        setup_load(&setup, &c.engine, &c.text, &err) &&
        (c.text->chat || error_set(&err, "%s has no chat template", setup_get_model_name(&setup)));
    if (ok) {
        main_thread = pthread_self();
        sem_init(&event_semaphore, 0, 0);
        sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt}, nullptr);
        c.variables = cJSON_CreateObject();
        if (c.options.no_think) set_thinking(&c, false);
        reset_conversation(&c);
        ok = run_chat_loop(&c, &err);
    }
    if (!ok) log_error("%s", err.text);
    cJSON_Delete(c.messages);
    cJSON_Delete(c.variables);
    engine_destroy(c.engine);
    model_text_destroy(c.text);
    setup_free(&setup);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

/* render_chat MODEL: prints the model's generation defaults, then one line of JSON per input
 * line. An input line is a chat {messages, tools, variables, add_generation_prompt}, or
 * {template, variables} for a standalone template, whose response has a taint flag per output
 * byte. */
#include <stdio.h>

#include "text/jinja/jinja.h"
#include "text/model_text.h"

static void write_ids(bytes *response, const char *key, const int_vec *ids) {
    bytes_printf(response, ", \"%s\": [", key);
    for (size_t i = 0; i < ids->n; i++) bytes_printf(response, "%s%d", i ? "," : "", ids->items[i]);
    bytes_add(response, "]}");
}

static bool render_standalone(const cJSON *request, bytes *out, int_vec *taint_flags,
                              error_msg *err) {
    const char *source = json_get_text(request, "template");
    jinja_template *t = jinja_parse(source, strlen(source), err);
    jinja_variables variables = {.input = json_get(request, "variables")};
    bytes from_input = {};
    bool ok = t && jinja_render(t, &variables, out, &from_input, err);
    for (size_t i = 0; i < from_input.n; i++) vec_push(taint_flags, (uint8_t)from_input.data[i]);
    bytes_free(&from_input);
    jinja_destroy(t);
    return ok;
}

static void handle_request(const model_text *text, const char *line, bytes *response) {
    error_msg err;
    bytes out = {};
    int_vec ids = {};
    cJSON *request = json_parse(line, strlen(line), &err);
    chat_input input = {json_get(request, "messages"), json_get(request, "tools"),
                        json_get(request, "variables"),
                        cJSON_IsTrue(json_get(request, "add_generation_prompt"))};
    bool is_standalone = json_get_text(request, "template");
    bool ok = request && (is_standalone ? render_standalone(request, &out, &ids, &err)
                                        : model_text_encode_chat(text, &input, &out, &ids, &err));
    bytes_add(response, ok ? "{\"text\": " : "{\"error\": ");
    ok ? json_write_string(response, out.data, out.n) : json_write_text(response, err.text);
    write_ids(response, is_standalone ? "from_input" : "ids", &ids);
    cJSON_Delete(request);
    bytes_free(&out);
    vec_free(&ids);
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    error_msg err;
    checkpoint *c = checkpoint_open(argv[1], CHECKPOINT_SHAPES, &err);
    model_text *text = c ? model_text_load(c, nullptr, &err) : nullptr;
    checkpoint_close(c);
    if (!text) return fprintf(stderr, "%s\n", err.text), 1;
    bytes response = {};
    bytes_printf(&response,
                 "{\"temperature\": %g, \"top_p\": %g, \"min_p\": %g, \"top_k\": %d, "
                 "\"repetition_penalty\": %g",
                 text->temperature, text->top_p, text->min_p, text->top_k,
                 text->repetition_penalty);
    write_ids(&response, "eos_ids", &text->eos_ids);
    char *line = nullptr;
    size_t capacity = 0;
    while (puts(response.data), getline(&line, &capacity, stdin) > 0) {
        bytes_truncate(&response, 0);
        handle_request(text, line, &response);
    }
    free(line);
    bytes_free(&response);
    model_text_destroy(text);
    return 0;
}

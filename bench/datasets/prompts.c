#include "bench/datasets/prompts.h"

#include "kernels/batch/sampling.h"

void prompt_add_message(cJSON *messages, const char *role, const char *content) {
    cJSON *message = cJSON_CreateObject();
    cJSON_AddStringToObject(message, "role", role);
    cJSON_AddStringToObject(message, "content", content);
    cJSON_AddItemToArray(messages, message);
}

prompt prompt_from_text(const char *text) {
    prompt p = {.messages = cJSON_CreateArray()};
    prompt_add_message(p.messages, "user", text);
    return p;
}

int32_t prompt_get_turn_count(const prompt *p) {
    return 1 + cJSON_GetArraySize(p->follow_ups);
}

bool prompt_encode(const model_text *text, const cJSON *messages, bool thinking, int_vec *ids,
                   error_msg *err) {
    bytes rendered = {};
    bool ok;
    if (text->chat) {
        cJSON *variables = cJSON_CreateObject();
        cJSON_AddBoolToObject(variables, "enable_thinking", thinking);
        chat_input input = {
            .messages = messages, .variables = variables, .add_generation_prompt = true};
        ok = model_text_encode_chat(text, &input, &rendered, ids, err);
        cJSON_Delete(variables);
    } else {
        const cJSON *message;
        cJSON_ArrayForEach (message, messages)
            bytes_printf(&rendered, "%s%s", rendered.n ? "\n" : "",
                         json_get_text(message, "content"));
        ok = tokenizer_encode(text->tokenizer, bytes_text(&rendered), rendered.n,
                              TOKENIZE_ADD_SPECIAL, ids, err);
    }
    bytes_free(&rendered);
    return ok;
}

prompt prompt_create_random(const tokenizer *t, int32_t token_count, uint64_t seed) {
    prompt p = {};
    for (uint64_t state = sampling_splitmix64(seed); p.ids.n < (size_t)token_count; state++) {
        int32_t id = (int32_t)(sampling_splitmix64(state) % (uint64_t)tokenizer_get_vocab_size(t));
        if (!tokenizer_is_special(t, id)) vec_push(&p.ids, id);
    }
    return p;
}

static void prompt_free(prompt *p) {
    cJSON_Delete(p->messages);
    cJSON_Delete(p->follow_ups);
    vec_free(&p->ids);
}

void prompts_free(prompt_vec *prompts) {
    for (size_t i = 0; i < prompts->n; i++) prompt_free(&prompts->items[i]);
    vec_free(prompts);
}

/* model_text.h: a checkpoint's tokenizer, chat template and generation defaults. Immutable after
 * loading, so thread-safe. */
#pragma once
#include "checkpoint/checkpoint.h"
#include "text/chat_template.h"
#include "text/tokenizer/tokenizer.h"

typedef struct {
    tokenizer *tokenizer;
    chat_template *chat; /* nullptr if the checkpoint has none */
    /* From generation_config.json. An absent key gets its neutral value: 0 for min_p and top_k,
     * 1 for the others. If do_sample is false, temperature is 0. */
    float temperature, top_p, min_p, repetition_penalty;
    int32_t top_k;
    int_vec eos_ids; /* from generation_config.json, config.json and tokenizer_config.json */
} model_text;

/* If the checkpoint has no tokenizer and `fallback_directory` is not nullptr, loads the
 * tokenizer, template and defaults from that directory. May run while another thread reads
 * tensors from `c`. */
model_text *model_text_load(const checkpoint *c, const char *fallback_directory, error_msg *err);
void model_text_destroy(model_text *text); /* Accepts nullptr. */

const char *model_text_get_template_source(const model_text *text); /* "" if there is none. */

/* Calls chat_template_encode with the model's template and tokenizer. Fails if there is no
 * template. */
bool model_text_encode_chat(const model_text *text, const chat_input *input, bytes *prompt,
                            int_vec *ids, error_msg *err);

/* setup.h: the options and start-up code shared by the subcommands that use a model. */
#pragma once
#include "checkpoint/hub/hub.h"
#include "cli/options.h"
#include "engine/engine.h"
#include "text/model_text.h"

typedef struct {
    const char *model, *draft; /* from the command line; nullptr if not given */
    const char *revision, *draft_revision;
    int32_t algorithm, load_format; /* SGLang and vLLM options; setup_resolve applies them */
    engine_config engine;
    /* Set by setup_resolve: */
    const char *name; /* the model's display name */
    char *model_path, *draft_path, *demo_path;
    hub_model *hub_target, *hub_draft; /* own any temporary files at those paths */
} model_setup;

/* Returns the engine options, which are parsed into the zero-initialized *setup. */
option_group setup_get_option_group(model_setup *setup);
/* Returns the model's display name. */
const char *setup_get_model_name(const model_setup *setup);

/* Locates or downloads the model and draft (by default the demo models), and sets their paths in
 * setup->engine. Validates their configs before downloading any weights. */
bool setup_resolve(model_setup *setup, hub_scope scope, error_msg *err);
/* Loads the tokenizer and chat template. Call after setup_resolve. */
model_text *setup_load_text(const model_setup *setup, error_msg *err);
/* Loads the engine and the model_text concurrently. On failure sets both to nullptr. Call after
 * setup_resolve. */
bool setup_load(const model_setup *setup, engine **e, model_text **text, error_msg *err);
void setup_free(model_setup *setup);

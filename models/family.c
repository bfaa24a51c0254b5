#include "models/family.h"

#include <assert.h>

#include "base/bytes.h"
#include "base/mem.h"

/* Ends at the first nullptr. */
static const model_family *families[16] = {
    &family_qwen3,       &family_qwen3_moe,        &family_qwen3_5, &family_qwen3_5_text,
    &family_qwen3_5_moe, &family_qwen3_5_moe_text, &family_qwen2,   &family_llama};

void family_register(const model_family *family) {
    size_t count = 0;
    while (families[count]) count++;
    assert(count + 1 < COUNT_OF(families));
    families[count] = family;
}

const model_family *family_find(const cJSON *json, error_msg *err) {
    const char *architecture = config_get_architecture(json);
    const char *name = architecture ? architecture : json_get_text(json, "model_type");
    for (size_t i = 0; name && families[i]; i++) {
        if (strcmp(name, architecture ? families[i]->architecture : families[i]->model_type) == 0)
            return families[i];
    }
    bytes supported = {};
    for (size_t i = 0; families[i]; i++)
        bytes_printf(&supported, "%s%s", i ? ", " : "", families[i]->architecture);
    error_format(err, "the architecture is %s; gallop runs %s", name ? name : "not given",
                 supported.data);
    bytes_free(&supported);
    return nullptr;
}

#include "models/draft.h"

#include "base/mem.h"

static const draft_type *const TYPES[] = {&draft_dflash};

const draft_type *draft_find_type(const cJSON *json) {
    for (size_t i = 0; i < COUNT_OF(TYPES); i++) {
        if (TYPES[i]->matches(json)) return TYPES[i];
    }
    return nullptr;
}

bool draft_configure(const checkpoint *files, const model_config *target, draft_source *out,
                     error_msg *err) {
    const draft_type *type = draft_find_type(checkpoint_get_config(files));
    /* If no type matches, the first one's reader reports what the config lacks. */
    *out = (draft_source){.type = type ? type : TYPES[0]};
    return out->type->configure(files, target, out, err) ||
           error_prefix(err, "%s", checkpoint_get_config_path(files));
}

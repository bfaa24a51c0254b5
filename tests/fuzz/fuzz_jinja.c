/* The input is a template. U+2603 occurs only in the variables, so every occurrence in the output
 * must be marked in `from_input`, unless the template can produce that character itself. */
#include "base/mem.h"
#include "text/jinja/jinja.h"

#define SNOWMAN "\xe2\x98\x83"

static const char VARIABLES[] =
    "{\"s\": \" a," SNOWMAN "\\nB \", \"xs\": [3, 1.5, true, null, 99999999999999999999], "
    "\"d\": {\"" SNOWMAN "\": {}, \"a\": [[]]}, \"add_generation_prompt\": true, \"messages\": ["
    "{\"role\": \"user\", \"content\": \"" SNOWMAN "\"}, {\"role\": \"assistant\", \"tool_calls\": "
    "[{\"function\": {\"name\": \"f\", \"arguments\": {\"a\": \"" SNOWMAN "\"}}}]}]}";

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t n) {
    static jinja_variables variables;
    error_msg err;
    if (!variables.input) variables.input = json_parse(VARIABLES, strlen(VARIABLES), &err);
    bytes out = {}, from_input = {};
    jinja_template *t = jinja_parse((const char *)data, n, &err);
    if (t && jinja_render(t, &variables, &out, &from_input, &err)) {
        if (from_input.n != out.n || utf8_get_valid_length(out.data, out.n) != out.n) abort();
        bool template_has_snowman = memmem(data, n, SNOWMAN, 3) || memmem(data, n, "2603", 4);
        for (size_t i = 0; i < out.n && !template_has_snowman; i++) {
            if (strncmp(out.data + i, SNOWMAN, 3) == 0 && !from_input.data[i]) abort();
        }
    } else if (utf8_get_valid_length(err.text, strlen(err.text)) != strlen(err.text)) {
        abort();
    }
    jinja_destroy(t);
    bytes_free(&out);
    bytes_free(&from_input);
    return 0;
}

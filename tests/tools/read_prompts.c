/* read_prompts NAME|FILE: prints each prompt as a line of JSON, [messages, follow-ups]. */
#include <stdio.h>

#include "base/log.h"
#include "bench/datasets/prompts.h"

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    prompt_vec prompts = {};
    error_msg err;
    bool ok = prompts_is_public(argv[1]) ? prompts_read_public(argv[1], &prompts, &err)
                                         : prompts_read_file(argv[1], &prompts, &err);
    if (!ok) log_error("%s", err.text);
    for (size_t i = 0; ok && i < prompts.n; i++) {
        char *messages = cJSON_PrintUnformatted(prompts.items[i].messages);
        char *follow_ups = cJSON_PrintUnformatted(prompts.items[i].follow_ups);
        printf("[%s,%s]\n", messages, follow_ups ? follow_ups : "[]");
        cJSON_free(messages);
        cJSON_free(follow_ups);
    }
    prompts_free(&prompts);
    return !ok;
}

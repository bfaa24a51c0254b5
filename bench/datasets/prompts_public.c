/* Public datasets, downloaded from their publishers. The prompt templates and order match the
 * DFlash authors' benchmark, so that acceptance lengths are comparable. */
#include <stdio.h>

#include "base/file.h"
#include "bench/datasets/prompts.h"
#include "bench/datasets/shuffle.h"
#include "checkpoint/hub/download.h"

#define GITHUB "https://raw.githubusercontent.com/"
#define STEP_BY_STEP "\nPlease reason step by step, and put your final answer within \\boxed{}."

typedef struct {
    const char *name, *url;
    /* The prompt is prefix + row[key] + suffix, or row["turns"] if `key` is nullptr. */
    const char *key, *prefix, *suffix;
    int32_t first_task_id, last_task_id; /* the test split, if the file has several splits */
} public_dataset;

static const public_dataset DATASETS[] = {
    {"gsm8k", GITHUB "openai/grade-school-math/master/grade_school_math/data/test.jsonl",
     "question", "", STEP_BY_STEP},
    {"math500", "https://huggingface.co/datasets/HuggingFaceH4/MATH-500/resolve/main/test.jsonl",
     "problem", "", STEP_BY_STEP},
    {"humaneval", GITHUB "openai/human-eval/master/data/HumanEval.jsonl.gz", "prompt",
     "Write a solution to the following problem and make sure that it passes the tests:\n"
     "```python\n",
     "\n```"},
    {"mbpp", GITHUB "google-research/google-research/master/mbpp/sanitized-mbpp.json", "prompt", "",
     "", 11, 510},
    {"mt-bench", GITHUB "lm-sys/FastChat/main/fastchat/llm_judge/data/mt_bench/question.jsonl"},
};

static const public_dataset *find_dataset(const char *name) {
    for (size_t i = 0; i < COUNT_OF(DATASETS); i++)
        if (!strcmp(DATASETS[i].name, name)) return &DATASETS[i];
    return nullptr;
}

bool prompts_is_public(const char *name) {
    return find_dataset(name);
}

static bool parse_public_row(const cJSON *row, const void *context, prompt_vec *out,
                             error_msg *err) {
    const public_dataset *dataset = context;
    if (!dataset->key)
        return json_get(row, "turns") ? prompts_parse_row(row, nullptr, out, err)
                                      : error_set(err, "expected \"turns\"");
    const char *body = json_get_text(row, dataset->key);
    if (!body) return error_set(err, "expected \"%s\"", dataset->key);
    int64_t task_id;
    if (dataset->last_task_id && !json_as_int(json_get(row, "task_id"), dataset->first_task_id,
                                              dataset->last_task_id, &task_id))
        return true;
    char *text = mem_format("%s%s%s", dataset->prefix, body, dataset->suffix);
    vec_push(out, prompt_from_text(text));
    free(text);
    return true;
}

char *prompts_get_cache_path(const char *name) {
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (cache && *cache) return mem_format("%s/gallop/datasets/%s.json", cache, name);
    return mem_format("%s/.cache/gallop/datasets/%s.json", home ? home : ".", name);
}

static bool download_dataset(const public_dataset *dataset, const char *path, error_msg *err) {
    const char *mirror = getenv("GALLOP_DATASET_MIRROR");
    char *url = mirror && *mirror ? mem_format("%s/%s.jsonl", mirror, dataset->name)
                                  : mem_strdup(dataset->url);
    bool ok = download_file(url, path, nullptr, err);
    free(url);
    return ok || error_prefix(err, "cannot download %s", dataset->name);
}

bool prompts_read_public(const char *name, prompt_vec *out, error_msg *err) {
    const public_dataset *dataset = find_dataset(name);
    char *path = prompts_get_cache_path(name);
    prompt_vec rows = {};
    bool ok = (file_exists(path) || download_dataset(dataset, path, err)) &&
              prompts_read_rows(path, parse_public_row, dataset, &rows, err);
    if (ok) {
        uint32_t *order = shuffle_like_python(42, (uint32_t)rows.n);
        for (size_t i = 0; i < rows.n; i++) vec_push(out, rows.items[order[i]]);
        rows.n = 0;
        free(order);
    } else {
        remove(path); /* It may be a proxy's error page. The next run downloads it again. */
    }
    prompts_free(&rows);
    free(path);
    return ok;
}

#include "cli/setup.h"

#include <libgen.h>
#include <limits.h>
#include <pthread.h>

#include "base/file.h"
#include "base/log.h"
#include "models/config.h"
#include "models/model.h"

#define SETUP(field) offsetof(model_setup, field)
#define ENGINE(field) offsetof(model_setup, engine.field)

static const option OPTIONS[] = {
    {"MODEL --model --model-path --target-model", OPTION_TEXT, SETUP(model), "MODEL",
     "A checkpoint directory, GGUF file or Hugging Face name (default: the demo pair)"},
    {"--draft --speculative-draft-model-path --draft-model", OPTION_TEXT, SETUP(draft), "MODEL",
     "A DFlash draft made for the model"},
    {"--revision", OPTION_TEXT, SETUP(revision), "REVISION",
     "The model's branch, tag or commit on the hub (default: main)"},
    {"--draft-revision --speculative-draft-model-revision", OPTION_TEXT, SETUP(draft_revision),
     "REVISION", "The draft's branch, tag or commit on the hub (default: main)"},
    {"--speculate", OPTION_CHOICE, ENGINE(speculate), "auto|chain|tree|off",
     "auto (default) selects the fastest mode per step; all modes give the same output"},
    {"--tree-nodes --speculative-num-draft-tokens", OPTION_INT, ENGINE(tree_nodes), "N",
     "Tree nodes verified per step, including the root; the maximum for auto", 2,
     BATCH_MAX_TREE_ROWS},
    {"--speculative-algorithm", OPTION_CHOICE, SETUP(algorithm), "auto|NONE|DFLASH",
     "DFLASH drafts and verifies a whole block in every step; NONE is target-only"},
    {"--device", OPTION_CHOICE, ENGINE(device), "auto|cpu|cuda",
     "auto selects a GPU if one is available"},
    {"--threads", OPTION_INT, ENGINE(thread_count), "N",
     "CPU threads per stage (default: the available cores, divided among stages)", 1, 1024},
    {"--pp --pp-size --pipeline-parallel-size", OPTION_INT, ENGINE(stage_count), "N",
     "Pipeline stages, each with one process and one GPU", 1, ENGINE_MAX_STAGES},
    {"--pp-layers", OPTION_INT_LIST, ENGINE(stage_layers), "A,B,...",
     "Layers per stage (default: the fastest partition that fits)", 1, CONFIG_MAX_LAYERS},
    {"--base-gpu-id", OPTION_INT, ENGINE(first_gpu), "N", "The first GPU to use (default: 0)", 0,
     1023},
    {"--workers-per-gpu", OPTION_INT, ENGINE(workers_per_gpu), "N",
     "Server replicas that share each device's memory", 1, 1024},
    {"--watchdog-timeout", OPTION_REAL, ENGINE(watchdog_s), "SECONDS",
     "Timeout for one step (default: 30 on CUDA with --pp)", 0.001, 1e6},
    {"--max-seq-len --max-model-len --context-length", OPTION_INT, ENGINE(max_seq_len), "N",
     "Maximum prompt plus output tokens (default: the model's limit or the KV pool size)", 2,
     1 << 24},
    {"--max-running-requests --max-num-seqs", OPTION_INT, ENGINE(max_running), "N",
     "Maximum concurrent requests (default: 64 on a CPU, 128 on CUDA)", 1, 4096},
    {"--max-batch-tokens --max-num-batched-tokens --chunked-prefill-size", OPTION_INT,
     ENGINE(max_batch_tokens), "N",
     "Maximum tokens per step (default: 512 on a CPU, 2048 on CUDA; half with --pp)", 1, 65536},
    {"--page-size --block-size", OPTION_INT, ENGINE(page_size), "N",
     "Tokens per KV page: 16 (default), 32, 64, 128 or 256", 16, 256},
    {"--max-total-tokens", OPTION_INT, ENGINE(max_total_tokens), "N", "KV pool size in tokens", 1,
     1 << 30},
    {"--kv-cache-memory-bytes", OPTION_SIZE, ENGINE(kv_bytes), "SIZE", "KV pool size in bytes",
     1024},
    {"--mem-fraction --mem-fraction-static --gpu-memory-utilization", OPTION_REAL,
     ENGINE(mem_fraction), "F", "Fraction of each device's memory to use in total (default: 0.9)",
     0.001, 1},
    {"--no-prefix-cache --disable-radix-cache --no-enable-prefix-caching", OPTION_FLAG,
     ENGINE(no_prefix_cache), nullptr, "Disable prefix caching between requests"},
    {"--no-cuda-graphs --enforce-eager --disable-cuda-graph", OPTION_FLAG, ENGINE(no_cuda_graphs),
     nullptr, "Launch kernels individually, without CUDA graphs"},
    {"--quantize --quantization", OPTION_CHOICE, ENGINE(quantize), "none|q8|q4|fp8",
     "Quantize the weights while loading: smaller and faster, less accurate"},
    {"--kv-cache-dtype", OPTION_CHOICE, ENGINE(kv_8bit), "auto|int8|q8_0|fp8|fp8_e4m3",
     "auto (default) is 16 bits; the others all mean 8-bit integers with scales"},
    {"--random-weights", OPTION_FLAG, ENGINE(random_weights), nullptr,
     "Needs only config.json; for timing and mock workers"},
    {"--load-format", OPTION_CHOICE, SETUP(load_format), "auto|dummy|safetensors|gguf",
     "dummy is --random-weights; other formats are detected from the files"},
    {"--trust-remote-code --enable-prefix-caching --enable-chunked-prefill", OPTION_IGNORED},
    {"--deterministic --enable-deterministic-inference", OPTION_IGNORED}, /* always enabled */
    {"--attention-backend --cuda-graph-max-bs", OPTION_IGNORED, 0, "*"},
    {"--speculative-draft-attention-backend --mamba-scheduler-strategy", OPTION_IGNORED, 0, "*"},
    {"--cuda-graph-bs", OPTION_IGNORED, 0, "..."},
    {"--dtype", OPTION_IGNORED, 0, "auto|bfloat16",
     "gallop computes from the checkpoint's own precision; omit this option, or see --quantize"},
    {"--tp-size --tp --tensor-parallel-size", OPTION_IGNORED, 0, "1",
     "gallop splits a model by layers; use --pp instead"},
    {},
};
enum { ALGORITHM_NONE = 1, ALGORITHM_DFLASH };
enum { LOAD_DUMMY = 1 };
enum { KV_FIRST_FP8 = 3 };

option_group setup_get_option_group(model_setup *setup) {
    return (option_group){"Model and engine", OPTIONS, setup};
}

const char *setup_get_model_name(const model_setup *setup) {
    return setup->model ? setup->model : "gallop-demo";
}

/* Returns the demo directory: next to the executable in a build tree, or under share/ in an
 * installation. Returns nullptr if neither exists. */
static char *find_demo(void) {
    static const char *const RELATIVE_PATHS[] = {"demo", "../share/gallop/demo"};
    char program[PATH_MAX], demo[PATH_MAX], *found = nullptr;
    const char *directory = realpath("/proc/self/exe", program) ? dirname(program) : ".";
    for (size_t i = 0; i < COUNT_OF(RELATIVE_PATHS) && !found; i++) {
        char *candidate = mem_format("%s/%s", directory, RELATIVE_PATHS[i]);
        if (realpath(candidate, demo)) found = mem_strdup(demo);
        free(candidate);
    }
    return found;
}

static bool select_demo_models(model_setup *s, error_msg *err) {
    if (!s->demo_path) return error_set(err, "MODEL is required: the demo pair is not installed");
    log_info("no model given, so this is the demo pair: a toy that knows sums, counting and short "
             "Python functions");
    log_info("for a real model: gallop serve Qwen/Qwen3-8B --draft z-lab/Qwen3-8B-DFlash-b16");
    s->model_path = mem_format("%s/target", s->demo_path);
    if (!s->draft) s->draft_path = mem_format("%s/dflash", s->demo_path);
    return true;
}

static void copy_hub_path(const hub_model *source, char **path) {
    if (!source) return;
    free(*path);
    *path = mem_strdup(hub_get_path(source));
}

static void update_paths(model_setup *s) {
    copy_hub_path(s->hub_target, &s->model_path);
    copy_hub_path(s->hub_draft, &s->draft_path);
    s->engine.model_path = s->model_path;
    s->engine.draft_path = s->draft_path;
}

/* Runs the load-time validation that does not need the weights. */
static bool check_configs(const model_setup *s, hub_scope scope, error_msg *err) {
    model_source source;
    checkpoint_mode mode = s->engine.random_weights ? CHECKPOINT_RANDOM : CHECKPOINT_SHAPES;
    const char *draft_path = s->engine.speculate == SPECULATE_OFF ? nullptr : s->draft_path;
    bool ok = model_source_open(&source, s->model_path, draft_path, mode, err) &&
              model_check(&source, &backend_cpu, err);
    model_source_close(&source);
    if (!ok || scope == HUB_NO_WEIGHTS) return ok;
    model_text *text = setup_load_text(s, err);
    ok = text != nullptr;
    model_text_destroy(text);
    return ok;
}

static bool download_models(model_setup *s, hub_scope scope, error_msg *err) {
    if (s->model && !(s->hub_target = hub_open((hub_query){s->model, s->revision, scope}, err)))
        return false;
    hub_query draft = {s->draft, s->draft_revision, scope, .is_draft = true};
    if (s->draft && s->engine.speculate != SPECULATE_OFF && !(s->hub_draft = hub_open(draft, err)))
        return false;
    update_paths(s);
    hub_model *const models[] = {s->hub_target, s->hub_draft};
    bool is_provisional = false;
    for (size_t i = 0; i < COUNT_OF(models); i++)
        is_provisional |= models[i] && hub_is_provisional(models[i]);
    bool ok = !is_provisional || check_configs(s, scope, err);
    for (size_t i = 0; !ok && i < COUNT_OF(models); i++)
        if (models[i]) hub_rewrite_error(models[i], err);
    for (size_t i = 0; ok && i < COUNT_OF(models); i++)
        ok = !models[i] || hub_download_weights(models[i], err);
    update_paths(s);
    return ok;
}

static void close_hub_models(model_setup *s) {
    hub_close(s->hub_target);
    hub_close(s->hub_draft);
    s->hub_target = s->hub_draft = nullptr;
}

bool setup_resolve(model_setup *s, hub_scope scope, error_msg *err) {
    s->engine.random_weights |= s->load_format == LOAD_DUMMY;
    s->engine.always_draft = s->algorithm == ALGORITHM_DFLASH;
    if (s->algorithm == ALGORITHM_NONE && s->engine.speculate == SPECULATE_AUTO)
        s->engine.speculate = SPECULATE_OFF;
    if (s->engine.always_draft && s->model && !s->draft) {
        return error_set(err, "--speculative-algorithm DFLASH needs --draft");
    }
    if (s->engine.random_weights) scope = HUB_NO_WEIGHTS;
    s->name = setup_get_model_name(s);
    s->demo_path = find_demo();
    if (s->engine.kv_8bit >= KV_FIRST_FP8)
        log_info("--kv-cache-dtype: gallop has no FP8 KV cache, and uses int8 with scales instead");
    if ((s->model || select_demo_models(s, err)) && download_models(s, scope, err)) return true;
    close_hub_models(s); /* The caller may exit without setup_free. */
    return false;
}

model_text *setup_load_text(const model_setup *s, error_msg *err) {
    checkpoint *files = checkpoint_open(s->model_path, CHECKPOINT_SHAPES, err);
    if (!files) return nullptr;
    /* Random weights need only a config, so the demo tokenizer serves as a fallback. */
    bool has_fallback = s->engine.random_weights && s->demo_path;
    char *fallback = has_fallback ? mem_format("%s/target", s->demo_path) : nullptr;
    model_text *text = model_text_load(files, fallback, err);
    free(fallback);
    checkpoint_close(files);
    return text;
}

typedef struct {
    const model_setup *setup;
    model_text *text;
    error_msg err;
} text_load_task;

static void *load_text(void *context) {
    text_load_task *task = context;
    task->text = setup_load_text(task->setup, &task->err);
    return nullptr;
}

static void log_engine(const engine_info *info) {
    log_info("%s%s on %s; speculation %s%s", info->architecture,
             info->random_weights ? " with RANDOM WEIGHTS" : "", info->device_name,
             info->speculation, info->has_draft ? ", with a DFlash draft" : "");
    log_info("context %d tokens; KV pool %d tokens (%.2f GiB); up to %d concurrent requests",
             info->max_seq_len, info->max_total_tokens,
             (double)info->kv_bytes_per_token * info->max_total_tokens / (1 << 30),
             info->max_running);
    for (int32_t i = 0; info->stage_count > 1 && i < info->stage_count; i++) {
        const stage_memory *stage = &info->stages[i];
        log_info("stage %d has layers %d to %d, in %.2f GiB", i, stage->first_layer,
                 stage->end_layer - 1, (double)stage_memory_get_total_bytes(stage) / (1 << 30));
    }
}

bool setup_load(const model_setup *s, engine **e, model_text **text, error_msg *err) {
    text_load_task task = {.setup = s};
    pthread_t thread;
    int error_code = pthread_create(&thread, nullptr, load_text, &task);
    *e = nullptr;
    *text = nullptr;
    if (error_code) return error_set(err, "cannot start a thread: %s", strerror(error_code));
    engine *loaded = engine_create(&s->engine, err);
    pthread_join(thread, nullptr);
    if (!loaded || !task.text) {
        if (loaded) *err = task.err;
        engine_destroy(loaded);
        model_text_destroy(task.text);
        return false;
    }
    *e = loaded;
    *text = task.text;
    log_engine(engine_get_info(loaded));
    return true;
}

void setup_free(model_setup *s) {
    close_hub_models(s);
    free(s->model_path);
    free(s->draft_path);
    free(s->demo_path);
    vec_free(&s->engine.stage_layers);
}

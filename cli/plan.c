/* gallop plan: prints the memory plan that start-up would allocate from. */
#include <stdio.h>

#include "base/command_line.h"
#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/setup.h"
#include "engine/device.h"
#include "engine/memory_plan.h"

typedef struct {
    int64_t device_bytes;
    int_vec stage_counts;
    bool json;
} plan_options;

#define FIELD(name) offsetof(plan_options, name)

static const option OPTIONS[] = {
    {"--device-memory", OPTION_SIZE, FIELD(device_bytes), "SIZE",
     "Plan for GPUs of this size, or a host with --device cpu (default: this machine)", 1 << 20},
    {"--pp --pp-size --pipeline-parallel-size", OPTION_INT_LIST, FIELD(stage_counts), "1,2,4",
     "Pipeline stages; a list compares their plans", 1, ENGINE_MAX_STAGES},
    {"--json", OPTION_FLAG, FIELD(json), nullptr, "Print JSON"},
    {},
};

typedef struct {
    model_source source;
    const backend_platform *platform;
    stage_device devices[ENGINE_MAX_STAGES];
    memory_plan memory;
    int32_t max_context;               /* with the largest KV pool that fits */
    int32_t full_length_request_count; /* concurrent requests of max_seq_len tokens */
    /* A `gallop serve` command that fits, and its options without the checkpoint paths. Both are
     * nullptr if no configuration fits. */
    char *command, *flags;
} plan_report;

static bool find_devices(const engine_config *o, int64_t device_bytes, plan_report *r,
                         error_msg *err) {
    r->platform = !device_bytes             ? device_select_platform(o->device, err)
                  : o->device == DEVICE_CPU ? &backend_cpu
                                            : &backend_cuda;
    if (!r->platform) return error_set(err, "%s; --device-memory plans without one", err->text);
    int32_t stage_count = engine_config_get_stage_count(o),
            device_count = !r->platform->is_accelerator ? 1 : stage_count;
    if (!device_bytes && r->platform->is_accelerator) {
        device_count = MAX(r->platform->get_device_count(err) - o->first_gpu, 1);
    }
    for (int32_t i = 0; i < stage_count; i++) {
        stage_device *entry = &r->devices[i];
        *entry = (stage_device){{.total_bytes = (size_t)device_bytes}, i % device_count};
        entry->device.free_bytes = entry->device.total_bytes;
        snprintf(entry->device.name, sizeof entry->device.name, "%s", r->platform->name);
        if (!device_bytes &&
            !r->platform->describe(o->first_gpu + entry->owner, &entry->device, err)) {
            return false;
        }
    }
    return true;
}

/* Sets the options that make `gallop serve` reproduce plan `m` regardless of the free memory at
 * that time. `layer_counts` is the storage for o->stage_layers. */
static void pin_options(const memory_plan *m, int32_t *layer_counts, engine_config *o) {
    const engine_info *info = &m->info;
    for (int32_t i = 0; i < info->stage_count; i++)
        layer_counts[i] = info->stages[i].end_layer - info->stages[i].first_layer;
    o->stage_count = info->stage_count > 1 ? info->stage_count : 0;
    o->stage_layers = (int_vec){layer_counts, (size_t)o->stage_count};
    o->max_seq_len = info->max_seq_len;
    o->max_total_tokens = info->max_total_tokens;
    o->kv_bytes = 0;
    o->mem_fraction = 0;
    if (m->scheduler.state_count) o->max_running = info->max_running;
}

static char *format_arguments(model_setup *setup) {
    argument_vec arguments = {};
    options_format(setup_get_option_group(setup), &arguments);
    char *text = command_line_format(arguments.items, arguments.n);
    for (size_t i = 0; i < arguments.n; i++) free(arguments.items[i]);
    vec_free(&arguments);
    return text;
}

static void format_command(model_setup setup, plan_report *r) {
    int32_t layer_counts[ENGINE_MAX_STAGES];
    if (r->memory.fits) {
        pin_options(&r->memory, layer_counts, &setup.engine);
    } else {
        setup.engine = r->memory.suggestion;
    }
    char *arguments = format_arguments(&setup);
    r->command = mem_format("gallop serve %s", arguments);
    free(arguments);
    setup.model = setup.draft = nullptr;
    r->flags = format_arguments(&setup);
}

static bool make_report(const model_setup *setup, int64_t device_bytes, plan_report *r,
                        error_msg *err) {
    const engine_config *o = &setup->engine;
    /* Prefer the weight files if they exist: their headers are more precise than the config. */
    if (o->random_weights || !memory_plan_open_model(&r->source, o, CHECKPOINT_WEIGHTS, err)) {
        model_source_close(&r->source);
        if (!memory_plan_open_model(&r->source, o, CHECKPOINT_SHAPES, err)) return false;
    }
    model_source_log_ignored_keys(&r->source);
    const memory_plan *m = &r->memory;
    if (!find_devices(o, device_bytes, r, err) ||
        !memory_plan_compute(&r->source, o, r->platform, r->devices, &r->memory, err)) {
        return false;
    }
    r->max_context = MIN(m->max_kv_tokens, r->source.config.max_positions);
    if (m->fits) {
        int32_t tokens_per_request = ROUND_UP(m->info.max_seq_len, m->info.page_size);
        r->full_length_request_count =
            MIN(m->info.max_total_tokens / tokens_per_request, m->info.max_running);
    }
    if (m->fits || m->has_suggestion) format_command(*setup, r);
    return true;
}

static void print_json(const plan_report *r) {
    const memory_plan *m = &r->memory;
    const engine_info *info = &m->info;
    bytes out = {};
    bytes_printf(&out,
                 "{\"fits\": %s, \"device\": \"%s\", \"kv_bytes_per_token\": %zu, "
                 "\"max_total_tokens\": %d, \"max_seq_len\": %d,\n \"max_running_requests\": %d, "
                 "\"full_length_requests\": %d, \"largest_context\": %d, \"largest_total_tokens\": "
                 "%d,\n \"command\": ",
                 m->fits ? "true" : "false", r->platform->name, info->kv_bytes_per_token,
                 info->max_total_tokens, info->max_seq_len, info->max_running,
                 r->full_length_request_count, r->max_context, m->max_kv_tokens);
    json_write_text(&out, r->command);
    bytes_add(&out, ",\n \"flags\": ");
    json_write_text(&out, r->flags ? r->flags : "");
    bytes_add(&out, ", \"shortfall\": ");
    json_write_text(&out, m->fits ? nullptr : m->error.text);
    bytes_add(&out, ",\n \"stages\": [");
    for (int32_t i = 0; i < info->stage_count; i++) {
        const stage_memory *s = &info->stages[i];
        bytes_printf(&out,
                     "%s\n  {\"layers\": [%d, %d], \"weights_bytes\": %zu, \"draft_bytes\": %zu, "
                     "\"kv_bytes\": %zu, \"overhead_bytes\": %zu, \"total_bytes\": %zu, "
                     "\"budget_bytes\": %zu, \"state_bytes\": %zu}",
                     i ? "," : "", s->first_layer, s->end_layer, s->weights_bytes, s->draft_bytes,
                     s->kv_bytes, s->overhead_bytes, stage_memory_get_total_bytes(s),
                     m->budget_bytes[i], s->state_bytes);
    }
    printf("%s]}", out.data);
    bytes_free(&out);
}

static bool should_use_gib(const plan_report *r) {
    return stage_memory_get_total_bytes(&r->memory.info.stages[0]) >= 1 << 30;
}

static void print_title(const plan_report *r, bool is_gib) {
    printf("%s%s on %s, in %s\n\n", r->source.family->architecture,
           r->memory.info.has_draft ? " with a DFlash draft" : "", r->devices[0].device.name,
           is_gib ? "GiB" : "MiB");
}

/* The first `column_count` of: weights, draft, KV, overhead, total, budget. */
static void print_sizes(const stage_memory *s, size_t budget_bytes, size_t column_count,
                        double unit) {
    const size_t sizes[] = {s->weights_bytes,
                            s->draft_bytes,
                            s->kv_bytes,
                            s->overhead_bytes,
                            stage_memory_get_total_bytes(s),
                            budget_bytes};
    for (size_t i = 0; i < column_count; i++) printf("%10.2f", (double)sizes[i] / unit);
}

static void print_table(const plan_report *r) {
    const memory_plan *m = &r->memory;
    const engine_info *info = &m->info;
    double unit = should_use_gib(r) ? 1 << 30 : 1 << 20;
    print_title(r, should_use_gib(r));
    printf("stage   layers   weights     draft        KV  overhead     total    budget\n");
    for (int32_t i = 0; i < info->stage_count; i++) {
        const stage_memory *s = &info->stages[i];
        bool is_shared = r->devices[i].owner != i;
        printf("%5d %4d-%-3d", i, s->first_layer, s->end_layer - 1);
        print_sizes(s, m->budget_bytes[i], is_shared ? 5 : 6, unit);
        puts(is_shared ? "    shared" : "");
    }
    printf("\nKV pool          %d tokens of %zu bytes; the budget allows %d\n",
           info->max_total_tokens, info->kv_bytes_per_token, m->max_kv_tokens);
    size_t state_bytes = 0;
    for (int32_t i = 0; i < info->stage_count; i++) state_bytes += info->stages[i].state_bytes;
    if (state_bytes) {
        printf("Recurrent state  %.2f of the overhead: %d slots, for requests and checkpoints\n",
               (double)state_bytes / unit, m->scheduler.state_count);
    }
    printf("Context          %d tokens; the largest that fits is %d\n", info->max_seq_len,
           r->max_context);
    if (!m->fits) {
        printf("Fits             no: %s\n", m->error.text);
        if (r->command) printf("Command          %s\n", r->command);
        return;
    }
    printf("Concurrency      %d at full context; %d, the most at once, at %d tokens each\n",
           r->full_length_request_count, info->max_running,
           MIN(info->max_total_tokens / info->max_running, info->max_seq_len));
    printf("Fits             yes\nCommand          %s\n", r->command);
}

static void print_comparison_row(const plan_report *r, double unit) {
    const memory_plan *m = &r->memory;
    stage_memory largest = {};
    size_t budget_bytes = 0;
    for (int32_t i = 0; i < m->info.stage_count; i++) {
        stage_memory sum = memory_plan_get_device_total(&m->info, r->devices, i);
        if (stage_memory_get_total_bytes(&sum) <= stage_memory_get_total_bytes(&largest)) continue;
        largest = sum;
        budget_bytes = m->budget_bytes[i];
    }
    printf("%4d", m->info.stage_count);
    print_sizes(&largest, budget_bytes, 6, unit);
    printf("%11d%9d%6s\n", m->info.max_total_tokens, m->info.max_seq_len, m->fits ? "yes" : "no");
}

static void print_comparison(const plan_report *reports, size_t count) {
    print_title(reports, should_use_gib(reports));
    printf("  pp   weights     draft        KV  overhead     total    budget  KV tokens  context  "
           "fits\n");
    for (size_t i = 0; i < count; i++)
        print_comparison_row(&reports[i], should_use_gib(reports) ? 1 << 30 : 1 << 20);
    printf("\nSizes are those of the fullest device.\n");
    for (const plan_report *r = reports; r < reports + count; r++) {
        printf("pp %-4d%s\n", r->memory.info.stage_count,
               r->memory.fits ? r->command : r->memory.error.text);
    }
}

static void print_reports(const plan_report *reports, size_t count, bool is_json) {
    if (!is_json) {
        count > 1 ? print_comparison(reports, count) : print_table(reports);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        if (count > 1) fputs(i ? ",\n" : "[", stdout);
        print_json(&reports[i]);
    }
    puts(count > 1 ? "]" : "");
}

static bool is_config_file(const char *path) {
    const char *extension = path ? strrchr(path, '.') : nullptr;
    return extension && !strcmp(extension, ".json") && !file_is_directory(path);
}

static bool run_plans(model_setup *setup, const plan_options *options, error_msg *err) {
    size_t count = MAX(options->stage_counts.n, 1);
    plan_report *reports = mem_alloc(count, sizeof *reports);
    bool ok = setup_resolve(setup, HUB_NO_WEIGHTS, err);
    for (size_t i = 0; ok && i < count; i++) {
        if (options->stage_counts.n) setup->engine.stage_count = options->stage_counts.items[i];
        ok = make_report(setup, options->device_bytes, &reports[i], err);
    }
    if (ok) print_reports(reports, count, options->json);
    if (ok && !setup->engine.random_weights &&
        (is_config_file(setup->model_path) || is_config_file(setup->draft_path)))
        log_info("a config has no weights: to serve, name its checkpoint or add --random-weights");
    for (size_t i = 0; i < count; i++) {
        model_source_close(&reports[i].source);
        free(reports[i].command);
        free(reports[i].flags);
    }
    free(reports);
    return ok;
}

int command_plan(int argc, char **argv) {
    model_setup setup = {};
    plan_options options = {};
    const option_group groups[] = {{"Plan", OPTIONS, &options}, setup_get_option_group(&setup)};
    parse_result parsed = options_parse(
        "Shows the memory that MODEL needs, from its config.json alone; MODEL may be that file.",
        groups, COUNT_OF(groups), argc, argv);
    int status = parsed == PARSE_ERROR ? EXIT_USAGE : EXIT_SUCCESS;
    error_msg err;
    if (parsed == PARSE_OK && !run_plans(&setup, &options, &err)) {
        log_error("%s", err.text);
        status = EXIT_FAILURE;
    }
    vec_free(&options.stage_counts);
    setup_free(&setup);
    return status;
}

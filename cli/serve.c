/* gallop serve: loads a model and serves HTTP requests until SIGINT or SIGTERM. */
#include <signal.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/replicas.h"
#include "cli/setup.h"
#include "engine/distributed/mpi.h"
#include "engine/distributed/worker_main.h"
#include "server/server.h"

typedef struct {
    server_options server;
    int32_t replica_count;
} serve_options;

#define FIELD(name) offsetof(serve_options, server.name)

static const option OPTIONS[] = {
    {"--host", OPTION_TEXT, FIELD(host), "ADDRESS",
     "The address to listen on (default: 127.0.0.1)"},
    {"--port", OPTION_INT, FIELD(port), "N",
     "The port to listen on (default: 30000); 0 selects a free port", 0, 65535},
    {"--api-key", OPTION_TEXT, FIELD(api_key), "KEY", "Require this key (or set GALLOP_API_KEY)"},
    {"--no-auth", OPTION_FLAG, FIELD(no_auth), nullptr,
     "Allow a non-loopback --host without an API key"},
    {"--served-model-name", OPTION_TEXT, FIELD(model_name), "NAME", "The model name in responses"},
    {"--stream-keep-alive", OPTION_FLAG, FIELD(sends_keep_alive), nullptr,
     "Send SSE comments on an idle stream, for clients and proxies that time out"},
    {"--workers --num-workers", OPTION_INT, offsetof(serve_options, replica_count), "N",
     "Start N servers on consecutive ports, each with its own GPUs", 1, 256},
    {},
};

static volatile sig_atomic_t is_serving, is_stopping, was_signalled;

/* The first signal starts a graceful drain. A second one, or any signal during loading, exits at
 * once. A signal that a worker or the replicas' parent forwarded with sigqueue never counts as the
 * second. */
static void on_signal(int number, siginfo_t *info, void *) {
    bool is_direct = info->si_code != SI_QUEUE;
    if (!is_serving || (is_direct && was_signalled)) _exit(128 + number);
    was_signalled |= is_direct;
    is_stopping = 1;
}

static bool serve_until_stopped(server *s, engine *e, error_msg *err) {
    const useconds_t poll_interval_us = 20000;
    while (!is_stopping && engine_is_healthy(e, err)) usleep(poll_interval_us);
    if (is_stopping) server_drain(s);
    if (mpi_get_rank(engine_get_info(e)->stage_count) == 0) watchdog_shorten_timeout();
    if (is_stopping && !server_is_idle(s)) {
        log_info("finishing the running requests; signal again to stop now");
    }
    while (!server_is_idle(s) && engine_is_healthy(e, err)) usleep(poll_interval_us);
    if (engine_is_healthy(e, err)) return true;
    /* The requests have failed. Keep the port open for 1 to 2 s, so that their error responses are
     * sent and health checks observe the failure. */
    log_info("stopping: %s", err->text);
    double failure_s = clock_get_seconds();
    while (clock_get_seconds() - failure_s < (server_is_idle(s) ? 1 : 2)) usleep(poll_interval_us);
    return false;
}

static bool run_server(model_setup *setup, server_options *options, error_msg *err) {
    double start_s = clock_get_seconds();
    options->model_path = setup_get_model_name(setup);
    if (!options->model_name) options->model_name = options->model_path;
    engine *e = nullptr;
    model_text *text = nullptr;
    server *s = server_start(options, err);
    bool ok = s && setup_resolve(setup, HUB_ALL_FILES, err) && setup_load(setup, &e, &text, err);
    if (ok) {
        server_attach(s, e, text);
        is_serving = 1;
        bool is_ipv6 = strchr(options->host, ':');
        char *url = mem_format("http://%s%s%s:%d", is_ipv6 ? "[" : "", options->host,
                               is_ipv6 ? "]" : "", server_get_port(s));
        const engine_info *info = engine_get_info(e);
        if (!info->has_draft && strcmp(info->speculation, "off") != 0)
            log_info("speculating by n-gram prompt lookup; for a target-only baseline, add "
                     "--speculate off");
        log_info("loaded in %.2f s", clock_get_seconds() - start_s);
        log_info("ready at %s", url);
        replicas_notify_ready(url);
        free(url);
        ok = serve_until_stopped(s, e, err);
    }
    server_destroy(s);
    engine_destroy(e);
    model_text_destroy(text);
    return ok;
}

static bool run_process_role(model_setup *setup, serve_options *options, char **argv,
                             error_msg *err) {
    if (options->replica_count > 1) {
        return setup_resolve(setup, HUB_ALL_FILES, err) &&
               replicas_run(options->replica_count, options->server.port, &setup->engine, argv,
                            err);
    }
    if (mpi_get_rank(engine_config_get_stage_count(&setup->engine)) > 0) {
        return setup_resolve(setup, HUB_ALL_FILES, err) && worker_main_mpi(&setup->engine, err);
    }
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_RESTART | SA_SIGINFO};
    sigaction(SIGINT, &action, nullptr);
    sigaction(SIGTERM, &action, nullptr);
    return run_server(setup, &options->server, err);
}

int command_serve(int argc, char **argv) {
    model_setup setup = {};
    const char *key = getenv("GALLOP_API_KEY");
    serve_options options = {
        {.host = "127.0.0.1", .port = 30000, .api_key = key && *key ? key : nullptr}};
    const option_group groups[] = {{"Server", OPTIONS, &options}, setup_get_option_group(&setup)};
    parse_result parsed =
        options_parse("Serves MODEL over HTTP.", groups, COUNT_OF(groups), argc, argv);
    if (parsed != PARSE_OK) return parsed == PARSE_HELP_PRINTED ? EXIT_SUCCESS : EXIT_USAGE;

    error_msg err;
    if (!run_process_role(&setup, &options, argv, &err)) {
        log_error("%s", err.text);
        _exit(EXIT_FAILURE); /* A GPU library's exit handlers would wait for a hung device. */
    }
    setup_free(&setup);
    return EXIT_SUCCESS;
}

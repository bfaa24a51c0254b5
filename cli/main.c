#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>

#include "base/file.h"
#include "base/log.h"
#include "base/mem.h"
#include "cli/commands.h"
#include "engine/distributed/worker_main.h"

static const struct {
    const char *name, *help;
    int (*run)(int argc, char **argv);
} COMMANDS[] = {
    {"serve", "Serve a model over HTTP", command_serve},
    {"chat", "Chat with a model in the terminal", command_chat},
    {"plan", "Show the memory that a model needs, and what fits", command_plan},
    {"check", "Compare this device's kernels with the reference", command_check},
    {"bench", "Benchmark speed and memory, and compare with other engines", command_bench},
};

static void print_usage(FILE *out) {
    fputs("Usage: gallop COMMAND [MODEL] [options]\n"
          "       gallop MODEL [options], which is gallop serve\n\n",
          out);
    for (size_t i = 0; i < COUNT_OF(COMMANDS); i++) {
        fprintf(out, "  %-12s%s\n", COMMANDS[i].name, COMMANDS[i].help);
    }
    fputs("\ngallop COMMAND --help lists a command's options.\n", out);
}

int main(int argc, char **argv) {
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);     /* A write beyond RLIMIT_FSIZE then fails with EFBIG. */
    prctl(PR_SET_NAME, "gallop"); /* Child processes would otherwise be named "exe". */
    const char *command = argc > 1 ? argv[1] : "";
    for (size_t i = 0; i < COUNT_OF(COMMANDS); i++) {
        if (strcmp(command, COMMANDS[i].name) == 0) return COMMANDS[i].run(argc - 1, argv + 1);
    }
    if (strcmp(command, "stage") == 0) return worker_main_child(argc - 1, argv + 1);
    if (strcmp(command, "--version") == 0) {
        puts("gallop " GALLOP_VERSION);
        return EXIT_SUCCESS;
    }
    bool is_help_requested =
        !strcmp(command, "--help") || !strcmp(command, "-h") || !strcmp(command, "help");
    /* Any other bare word is more likely a mistyped command than a hub model name without an
     * owner. */
    if (!is_help_requested && (*command == '-' || strpbrk(command, "/.") || file_exists(command))) {
        argv[0] = (char[]){"serve"};
        return command_serve(argc, argv);
    }
    if (*command && !is_help_requested) log_error("unknown command %s", command);
    print_usage(is_help_requested ? stdout : stderr);
    return is_help_requested ? EXIT_SUCCESS : EXIT_USAGE;
}

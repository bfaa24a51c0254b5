/* commands.h: the subcommands. Each receives its name as argv[0] and returns the exit status. */
#pragma once

constexpr int EXIT_USAGE = 2;

int command_chat(int argc, char **argv);
int command_check(int argc, char **argv);
int command_serve(int argc, char **argv);
int command_plan(int argc, char **argv);
int command_bench(int argc, char **argv);

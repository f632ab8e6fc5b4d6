#include "cli/command.h"

int main(int argc, char** argv) { return reshard::cli::run_command(argc, argv); }

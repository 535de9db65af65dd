/* The commands, one file each. `argv` holds the words after the command's name. */
#pragma once

#include "base/error.h"

typedef int mn_command(int argc, char **argv, struct mn_error *err);
mn_command mn_command_convert;
mn_command mn_command_test;
mn_command mn_command_features;
mn_command mn_command_describe;

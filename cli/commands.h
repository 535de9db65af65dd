/* The commands. */
#pragma once

#include <stdbool.h>

#include "cli/flags.h"

/* A failure that someone else has been told of, and will print. */
enum { MN_FAILURE_SHOWN = -2 };

/* Likewise, with this exit status. */
#define MN_EXIT_WITH(status) (-1000 - (status))

mn_command mn_command_convert;
mn_command mn_command_test;
mn_command mn_command_features;
mn_command mn_command_describe;
mn_command mn_command_outline;
mn_command mn_command_doctor;
mn_command mn_command_completion;
mn_command mn_command_train;
mn_command mn_command_trainer;
mn_command mn_command_scheduler;
mn_command mn_command_server;
mn_command mn_command_worker;
mn_command mn_command_submit;
mn_command mn_command_resubmit;
mn_command mn_command_status;
mn_command mn_command_wait;
mn_command mn_command_logs;
mn_command mn_command_fetch;
mn_command mn_command_export;
mn_command mn_command_run;
mn_command mn_command_stand_in;
mn_command mn_command_group;
mn_command mn_command_runner;
mn_command mn_command_cancel;
mn_command mn_command_save;
mn_command mn_command_jobs;
mn_command mn_command_queues;
mn_command mn_command_credentials;
mn_command mn_command_keys;
mn_command mn_command_slurm;
mn_command mn_command_nodes;
mn_command mn_command_dashboard;
mn_command mn_command_drain;
mn_command mn_command_bench;

/* These two describe all the others, which `program` lists. */
int mn_command_complete(const struct mn_usage *program, int argc, char **argv);
int mn_command_manual(const struct mn_usage *program, int argc, char **argv, struct mn_error *err);

/* Whether srun has started several copies of this command, which should then be one job.
 * `argv` begins with the command's name. */
bool mn_slurm_takes_over(int argc, char **argv);

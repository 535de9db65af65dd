/* What a job may ask for, and what of that must not be shown or stored. */
#pragma once

#include "proto/message.h"

int mn_job_check_spec(const Mn__JobSpec *spec, struct mn_error *err);
void mn_job_redact_spec(Mn__JobSpec *spec);

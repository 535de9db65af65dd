/* Chooses how a job's servers apply its pushes. docs/asynchrony.md has the measurements. */
#pragma once

#include "proto/message.h"

Mn__Policy mn_policy_choose(const Mn__JobSpec *spec, const Mn__Model *model);

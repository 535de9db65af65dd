/* The settings in Amazon's two files, ~/.aws/credentials and ~/.aws/config. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "lib/base/error.h"

struct mn_aws_config {
    const char *profile; /* the one that the environment chooses */
    struct mn_aws_setting {
        char *section, *name, *value;
    } * settings;
    size_t count;
};

/* Release it after a failure too. */
int mn_aws_config_load(struct mn_aws_config *config, struct mn_error *err);
void mn_aws_config_release(struct mn_aws_config *config);

bool mn_aws_config_has(const struct mn_aws_config *config, const char *profile);

/* NULL if it is absent or empty. A setting indented below `s3 =` is named "s3.NAME". */
const char *mn_aws_config_get(const struct mn_aws_config *config, const char *profile,
                              const char *name);

/* The variable if it is set, or else the chosen profile's setting. */
const char *mn_aws_config_prefer(const struct mn_aws_config *config, const char *variable,
                                 const char *name);

const char *mn_aws_config_region(const struct mn_aws_config *config);

/* The address that the user has given for the service "s3" or "sts", or NULL for Amazon's own. */
int mn_aws_config_endpoint(const struct mn_aws_config *config, const char *service,
                           const char **endpoint, struct mn_error *err);

/* Under which Amazon's own services lie in that region. */
const char *mn_aws_domain(const char *region);

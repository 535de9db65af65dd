#include "worker/engine/net/derivative.h"

static struct mn_term *only_if(struct mn_term *condition, struct mn_term *dy) {
    return mn_select(condition, dy, mn_number(dy->graph, 0));
}

static struct mn_term *unless(struct mn_term *condition, struct mn_term *dy) {
    return mn_select(condition, mn_number(dy->graph, 0), dy);
}

static struct mn_term *one_minus(struct mn_term *a) {
    return mn_subtract(mn_number(a->graph, 1), a);
}

static struct mn_term *power_slope(struct mn_term *base, struct mn_term *exponent) {
    struct mn_term *lowered = exponent->function == MN_CONSTANT
                                  ? mn_number(base->graph, exponent->constant - 1)
                                  : mn_plus(exponent, -1);
    return mn_multiply(mn_binary(MN_POWER, base, lowered), exponent);
}

/* The gradient of argument `which` of the term, whose value is y. NULL stands for zero. */
static struct mn_term *pass_back(const struct mn_term *term, int which, struct mn_term *y,
                                 struct mn_term *dy) {
    struct mn_term *a = term->arguments[0], *b = term->arguments[1];
    switch (term->function) {
    case MN_NEGATE: return mn_unary(MN_NEGATE, dy);
    case MN_ABS: return mn_multiply(dy, mn_unary(MN_SIGN, a));
    case MN_RELU: return only_if(mn_with_number(MN_GREATER, y, 0), dy);
    case MN_SQRT: return mn_divide(mn_times(dy, 0.5f), y);
    case MN_EXP: return mn_multiply(dy, y);
    case MN_LOG: return mn_divide(dy, a);
    case MN_LOG1P: return mn_divide(dy, mn_plus(a, 1));
    case MN_TANH: return mn_multiply(dy, one_minus(mn_multiply(y, y)));
    case MN_SIGMOID: return mn_multiply(dy, mn_multiply(y, one_minus(y)));
    case MN_COS: return mn_multiply(dy, mn_unary(MN_COS, mn_plus(a, (float)M_PI_2)));
    case MN_ADD: return dy;
    case MN_SUBTRACT: return which ? mn_unary(MN_NEGATE, dy) : dy;
    case MN_MULTIPLY: return mn_multiply(dy, which ? a : b);
    case MN_DIVIDE: return mn_divide(which ? mn_unary(MN_NEGATE, mn_multiply(dy, y)) : dy, b);
    case MN_POWER:
        return mn_multiply(dy, which ? mn_multiply(y, mn_unary(MN_LOG, a)) : power_slope(a, b));
    /* On a tie, the first argument gets the gradient. */
    case MN_MAXIMUM: return (which ? only_if : unless)(mn_binary(MN_GREATER, b, a), dy);
    case MN_MINIMUM: return (which ? only_if : unless)(mn_binary(MN_GREATER, a, b), dy);
    case MN_SELECT: return which ? (which == 1 ? only_if : unless)(a, dy) : NULL;
    case MN_WITH_SLOPE: return which == 1 ? mn_multiply(dy, term->arguments[2]) : NULL;
    default: return NULL;
    }
}

static void add_to(struct mn_term **total, struct mn_term *part) {
    if (part) *total = *total ? mn_add(*total, part) : part;
}

void mn_differentiate(struct mn_graph *graph, const struct mn_op *op, struct mn_term *dy,
                      struct mn_term *gradients[MN_ROLE_COUNT]) {
    struct mn_term *terms[MN_MAX_INSTRUCTIONS], *adjoints[MN_MAX_INSTRUCTIONS] = {0};
    mn_lift(graph, op, NULL, terms);
    for (int i = 0; i < MN_ROLE_COUNT; i++) gradients[i] = NULL;
    int last = op->expression.length - 1;
    adjoints[last] = dy;
    for (int i = last; i >= 0; i--) {
        const struct mn_instruction *step = &op->expression.code[i];
        if (!adjoints[i]) continue;
        if (step->function == MN_LOAD) add_to(&gradients[step->operand], adjoints[i]);
        /* Values inside the expression are computed again; a map's result is still in memory. */
        bool is_stored = i == last && op->kind == MN_OP_MAP;
        struct mn_term *y = is_stored ? mn_read(graph, op->out[MN_Y]) : terms[i];
        for (int which = 0; which < mn_argument_count(step->function); which++)
            add_to(&adjoints[step->arguments[which]], pass_back(terms[i], which, y, adjoints[i]));
    }
}

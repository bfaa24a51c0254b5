/* JSON numbers. Bounds and multipleOf are enforced on the decimal digits, so a constrained
 * number cannot have an exponent. */
#include <math.h>
#include <stdio.h>

#include "text/grammar/compiler.h"

/* per side of the decimal point; stops unbounded digit generation */
constexpr int MAX_DIGITS = 20;
constexpr int MAX_DIVISOR = 10000;

typedef struct {
    bool is_negative;
    char integer_part[700];
    const char *fraction; /* points into integer_part, after its NUL; no trailing zeros */
} decimal;

/* An integer keeps its source text; any other number becomes the shortest round-trip decimal. */
static void read_decimal(compiler *c, const cJSON *number, decimal *out) {
    double magnitude = fabs(number->valuedouble);
    const char *source_text = number->valuestring;
    if (!isfinite(magnitude)) compiler_fail(c, "a number is too large");
    out->is_negative = number->valuedouble < 0;
    if (source_text && !strpbrk(source_text, ".eE")) {
        snprintf(out->integer_part, sizeof out->integer_part, "%s",
                 source_text + strspn(source_text, "-0"));
        if (magnitude == 0) memcpy(out->integer_part, "0", 2);
    } else {
        int digit_count = 0;
        do {
            pool_charge_work(c->pool, 100);
            snprintf(out->integer_part, sizeof out->integer_part, "%.*e", digit_count++, magnitude);
        } while (strtod(out->integer_part, nullptr) != magnitude);
        int exponent = (int)strtol(strchr(out->integer_part, 'e') + 1, nullptr, 10);
        snprintf(out->integer_part, sizeof out->integer_part, "%.*f",
                 MAX(digit_count - 1 - exponent, 0), magnitude);
    }
    char *separator = strchrnul(out->integer_part, '.');
    out->fraction = separator + (*separator == '.');
    *separator = '\0';
}

static expr compile_digits(expr_pool *p, size_t min, uint32_t max) {
    return expr_repeat(p, expr_range(p, '0', '9'), (uint32_t)min, max);
}

static expr compile_equal_magnitude(expr_pool *p, const decimal *d) {
    expr zeros = expr_repeat(p, expr_text(p, "0"), 0, UNBOUNDED);
    expr fraction = SEQ(p, expr_text(p, "."), expr_text(p, d->fraction), zeros);
    return expr_concat(p, expr_text(p, d->integer_part),
                       *d->fraction ? fraction : OPTIONAL(p, fraction));
}

static expr compile_greater_magnitude(expr_pool *p, const decimal *d) {
    expr zeros = expr_repeat(p, expr_text(p, "0"), 0, UNBOUNDED);
    expr e = SEQ(p, zeros, expr_range(p, '1', '9'), EXPR_ANYTHING);
    for (size_t i = strlen(d->fraction); i--;) {
        int digit = (unsigned char)d->fraction[i];
        e = OR(p, SEQ(p, expr_range(p, digit + 1, '9'), EXPR_ANYTHING),
               SEQ(p, expr_range(p, digit, digit), e));
    }
    e = SEQ(p, expr_text(p, "."), e);
    size_t n = strlen(d->integer_part);
    for (size_t i = n; i--;) {
        int digit = (unsigned char)d->integer_part[i];
        expr rest = SEQ(p, compile_digits(p, n - 1 - i, (uint32_t)(n - 1 - i)), EXPR_ANYTHING);
        e = OR(p, SEQ(p, expr_range(p, digit + 1, '9'), rest),
               SEQ(p, expr_range(p, digit, digit), e));
    }
    return OR(p, e, SEQ(p, compile_digits(p, n + 1, (uint32_t)n + 1), EXPR_ANYTHING));
}

expr number_compile_syntax(compiler *c, bool is_integer, bool is_constrained) {
    expr_pool *p = c->pool;
    expr zero = expr_text(p, "0"), minus = expr_text(p, "-");
    expr integer_part =
        OR(p, zero, SEQ(p, expr_range(p, '1', '9'), compile_digits(p, 0, MAX_DIGITS - 1)));
    expr fraction = OPTIONAL(p, SEQ(p, expr_text(p, "."), compile_digits(p, 1, MAX_DIGITS)));
    expr exponent = SEQ(p, expr_byte_set(p, "eE"), OPTIONAL(p, expr_byte_set(p, "+-")),
                        compile_digits(p, 1, 2));
    expr number = SEQ(p, OPTIONAL(p, minus), integer_part, is_integer ? EXPR_EMPTY : fraction,
                      is_integer || is_constrained ? EXPR_EMPTY : OPTIONAL(p, exponent));
    if (!is_constrained) return number;
    expr minus_zero = SEQ(p, minus, expr_repeat(p, expr_byte_set(p, "0."), 1, UNBOUNDED));
    return AND(p, number, expr_not(p, minus_zero));
}

expr number_compile_literal(compiler *c, const cJSON *number) {
    expr_pool *p = c->pool;
    decimal d;
    read_decimal(c, number, &d);
    expr fraction = SEQ(p, expr_text(p, "."), expr_text(p, d.fraction));
    return SEQ(p, expr_text(p, d.is_negative ? "-" : ""), expr_text(p, d.integer_part),
               *d.fraction ? fraction : EXPR_EMPTY);
}

/* Matches integers, and decimals with few enough digits that no two round to the same double. */
static expr compile_round_trip_numbers(expr_pool *p) {
    expr zeros = expr_repeat(p, expr_byte_set(p, "0.-"), 0, UNBOUNDED);
    expr significant = expr_repeat(p, expr_byte_set(p, "0123456789."), 0, 15);
    expr integer = SEQ(p, OPTIONAL(p, expr_text(p, "-")), compile_digits(p, 1, UNBOUNDED));
    return OR(p, integer, SEQ(p, zeros, significant));
}

expr number_compile_bound(compiler *c, const cJSON *bound, bool is_maximum, bool is_exclusive) {
    expr_pool *p = c->pool;
    decimal d;
    read_decimal(c, bound, &d);
    expr minus = expr_text(p, "-"), equal = compile_equal_magnitude(p, &d),
         above = compile_greater_magnitude(p, &d);
    if (d.is_negative) {
        above = expr_not(p, SEQ(p, minus, OR(p, above, equal)));
        equal = SEQ(p, minus, equal);
    }
    if (is_maximum == is_exclusive) above = OR(p, above, equal);
    expr in_range = is_maximum ? expr_not(p, above) : above;
    return is_exclusive ? AND(p, in_range, compile_round_trip_numbers(p)) : in_range;
}

expr number_compile_multiple(compiler *c, const cJSON *divisor) {
    expr_pool *p = c->pool;
    decimal d;
    read_decimal(c, divisor, &d);
    size_t decimal_place_count = strlen(d.fraction);
    double scaled = round(divisor->valuedouble * pow(10, (double)decimal_place_count));
    if (!(scaled >= 1 && scaled <= MAX_DIVISOR)) {
        compiler_fail(c,
                      "\"multipleOf\" must be positive, and at most %d without its decimal point",
                      MAX_DIVISOR);
    }
    /* Each omitted decimal place multiplies the value of the digits by 10. */
    size_t base = p->operand_stack.n;
    uint32_t modulus = (uint32_t)scaled;
    expr integer_part = SEQ(p, OPTIONAL(p, expr_text(p, "-")), compile_digits(p, 1, UNBOUNDED));
    for (size_t n = decimal_place_count + 1; n--;) {
        expr fraction =
            n ? SEQ(p, expr_text(p, "."), compile_digits(p, n, (uint32_t)n)) : EXPR_EMPTY;
        expr_push(p, AND(p, SEQ(p, integer_part, fraction), expr_multiple(p, modulus, 0)));
        modulus /= (modulus % 2 ? 1 : 2) * (modulus % 5 ? 1 : 5);
    }
    return expr_join(p, KIND_OR, base);
}

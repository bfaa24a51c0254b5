/* Regexes for the "format" keyword. Each matches only valid text, in its common forms. */
#include "text/grammar/compiler.h"

#define DAY_28 "(0[1-9]|1\\d|2[0-8])"
#define LEAP_PAIR "(0[48]|[2468][048]|[13579][26])"
#define DATE                                                                                       \
    "(?!0000)(\\d{4}-((0[1-9]|1[0-2])-" DAY_28 "|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"    \
    "|(\\d\\d" LEAP_PAIR "|" LEAP_PAIR "00)-02-29)"
#define MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME MINUTE ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" MINUTE ")"
#define COUNT "\\d{1,6}"
#define HOURS "T(" COUNT "H(" COUNT "M(" COUNT "S)?)?|" COUNT "M(" COUNT "S)?|" COUNT "S)"
#define DAYS "(" COUNT "Y(" COUNT "M(" COUNT "D)?)?|" COUNT "M(" COUNT "D)?|" COUNT "D)"
#define HEX "[0-9a-fA-F]"
#define UUID(version, variant)                                                                     \
    "^" HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}$"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 "(" OCTET "\\.){3}" OCTET
#define GROUP HEX "{1,4}"
#define GROUPS(max) "(" GROUP "(:" GROUP "){0," #max "})?"
#define IPV6                                                                                       \
    "((" GROUP ":){7}" GROUP "|::" GROUPS(6) "|(" GROUP ":){1}:" GROUPS(                           \
        5) "|(" GROUP                                                                              \
           ":){2}:" GROUPS(4) "|(" GROUP ":){3}:" GROUPS(3) "|(" GROUP ":){4}:" GROUPS(            \
               2) "|(" GROUP ":){5}:" GROUPS(1) "|(" GROUP ":){6}:" GROUPS(0) "|(" GROUP ":){7}:)"
/* These avoid bounded repeats: each repeat count would be a separate state with its own mask. */
#define LABEL "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*"
#define HOST "(" LABEL "\\.)*[a-zA-Z]+"
#define EMAIL "[\\w%+'-]+(\\.[\\w%+'-]+)*@" LABEL "\\." HOST
#define PATH_CHAR "([\\w.~!$&'()*+,;=:@/?-]|%" HEX HEX ")"
#define URI                                                                                        \
    "[a-z][a-z0-9+.-]*:(//(" HOST "|" IPV4 ")(:[1-9]\\d{0,3})?([/?]" PATH_CHAR "*)?|\\w" PATH_CHAR \
    "*)(#" PATH_CHAR "*)?"

static const struct {
    const char *name, *pattern;
} FORMATS[] = {
    {"date", "^" DATE "$"},
    {"time", "^" TIME "$"},
    {"date-time", "^" DATE "T" TIME "$"},
    {"duration", "^P(" DAYS "(" HOURS ")?|" HOURS "|" COUNT "W)$"},
    {"uuid", UUID(HEX, HEX)},
    {"uuid4", UUID("4", "[89abAB]")},
    {"ipv4", "^" IPV4 "$"},
    {"ipv6", "^" IPV6 "$"},
    {"ipvanyaddress", "^(" IPV4 "|" IPV6 ")$"},
    {"hostname", "^(?!.*[^.]{64})(?!.{254})" HOST "$"},
    {"email", "^" EMAIL "$"},
    {"uri", "^" URI "$"},
    {"uri-reference", "^(" URI "|/(\\w" PATH_CHAR "*)?)$"},
    {"binary", ""},
    {"password", ""},
    {"path", ""},
};

const char *format_get_pattern(const char *format) {
    for (size_t i = 0; i < COUNT_OF(FORMATS); i++) {
        if (strcmp(FORMATS[i].name, format) == 0) return FORMATS[i].pattern;
    }
    return nullptr;
}

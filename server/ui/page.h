/* page.h: the chat page, compiled in from page.html. */
#pragma once

extern const unsigned char PAGE_HTML[]; /* NUL-terminated. */

/* Content-Security-Policy: the page loads no external resources, connects only to this server, and
 * cannot inject strings as HTML (Trusted Types). */
#define PAGE_POLICY                                                                                \
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "   \
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "            \
    "require-trusted-types-for 'script'"

/* nfc.h: Unicode Normalization Form C. */
#pragma once
#include "base/bytes.h"

/* Appends the NFC of `text`, which must be valid UTF-8. A run of k combining marks takes O(k log
 * k) time. */
void nfc_append(bytes *out, const char *text, size_t n);

#include "server/ui/page.h"

const unsigned char PAGE_HTML[] = {
#embed "page.html" suffix(, 0)
};

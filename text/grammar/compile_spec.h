/* compile_spec.h: compiles a whole response: a JSON value, or tool calls in the model's format. */
#pragma once
#include "text/grammar/compiler.h"
#include "text/grammar/grammar_spec.h"

/* Set c->pool and zero-initialize the other fields. */
expr compile_spec(compiler *c, const grammar_spec *spec);

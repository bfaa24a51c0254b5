gallop_layer(cpu PATTERNS *.c USES gallop_kernels)

gallop_layer(server PATTERNS *.c */*.c USES gallop_engine PkgConfig::libmicrohttpd)

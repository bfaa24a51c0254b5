from environment import isolate_environment

isolate_environment()

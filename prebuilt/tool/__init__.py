"""The SCons tool. Nothing else knows about SCons."""

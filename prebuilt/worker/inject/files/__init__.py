"""Reports what this process uses in the tree, to the log that prebuilt.install.events describes.

Python announces most of it to an audit hook. It does not announce a stat, a link read, a failed import or a variable,
so those functions are wrapped.
"""

"""Fresh slots that are forked from a parent which has imported their packages already.

A fresh slot notes which `known` packages its task imports, and under which conditions (`recording`). A parent repeats
those imports and checks that they left nothing that two processes must not share (`parent`, `hazards`). In its children
the modules stay out of sight until the task imports them under the same conditions (`preloaded`).
"""

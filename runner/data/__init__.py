"""Data sets. Each `_target_` in conf/dataset/ returns a `runner.data.base.Data`.

The packages `text` and `images` import the modules here, which import neither of them.
"""

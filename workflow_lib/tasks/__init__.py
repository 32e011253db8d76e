"""Defines the training tasks, one folder for each `task.kind`.

Start with `base.TaskSettings`, which lists what the pipeline asks of a task. In a task's folder, `__init__.py` has the
settings, `encode.py` turns records into samples, `model.py` has the loss and the predictions, and `score.py` scores
those predictions. `classification` is the simplest task. `language` and `media` hold code that several tasks share.
"""

"""The transactional workspace.

A command writes to a stage in the state folder (`store`): an overlay's upper layer, or a copy.
Afterwards `scan` turns the stage into a journal of steps, `protect` holds some back, and `apply`
carries out the rest, which it can safely do twice. `transaction` orders this around a run, under
`locks`. All file access goes through `Folder`, which follows no link.
"""

"""Cut runs of consecutive nodes out of a program, each as a program of its own, called a stage. Needs no torch.

To cut a whole program, so that each stage owns and writes its state:

    uncut = Uncut(program)
    stages = uncut.cut(uncut.cutter.balanced(4))
    stages.programs(), stages.manifest()

To cut out one run:

    opened = regions.open_all(whole)
    flow = Flow(whole, Holdings(whole), [before, wanted, after])
    program = cut_out(flow, flow.stages[1], opened)

`whole` takes its inputs as flat positional arguments (`signature.flatten`). It is changed, so give a copy.
"""

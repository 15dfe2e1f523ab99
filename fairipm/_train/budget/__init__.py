"""Training to a budget. The section of that name in docs/method.md has the whole method on a page.

The modules follow its pseudocode:

- `measure(w)` is in `position`. It rests on `reading`, `pairs` and `cut_offs`, which `gaps` joins
  into one table of comparisons. Its drift comes from `curvature`, and its quirks from `copies`.
- `solve` is in `solver`, and the quadratic program of one step in `program`. `constraint` has the
  limits on the prices, and the width of the smoothing. `ranking` picks the best of its steps.
- `fit` belongs to each kind of model. `lockstep` has what trees and networks share of it, and
  `cautious` what trees and linear models do.
- A fit ends with a `final_state`, which `outcome` and `binding` turn into attributes and warnings.

For trees the calls run from `TreeBudgetTrainer.start`, which tries the ordinary model, to
`BudgetTraining.advance`, which grows each run and calls `Pricing.renew`. `BudgetTraining.fitted`
then calls `Pricing.settle` and `outcome`. Both methods of `Pricing` call `Solver.solve`.

Besides the words defined on that page, the code uses these:

- A *pair* is two cells, of which one may be only so far ahead of the other.
- A *place* is one segment of one column of scores, and its *anchor* is where training pulls on it.
- A *line* is a pair at all its places, and so a row of the table of comparisons. Under a mean over
  control levels it is a whole attribute. The comparisons of a line give way together.
- *Pulls* are a priced sum of comparisons, as a factor on each cell's rate at each place.
- The *spread* of some scores is their mean absolute deviation.
"""

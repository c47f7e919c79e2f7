# Every combination of the swept values.
method: grid
zip: []  # keys to vary together instead of crossing: [a,b], or several sets: [[a,b],[c,d]]

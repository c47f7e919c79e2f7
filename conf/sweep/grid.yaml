# Every combination of the swept values.
method: grid
zip: []  # keys that vary together and are not crossed: [a,b], or several such sets: [[a,b],[c,d]]

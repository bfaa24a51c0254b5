/* The built-in prompts. Maths, code and chat are interleaved, so that any prefix is balanced. */
#include "bench/datasets/prompts.h"

static const char *const MATHS[] = {
    "Ada has 7 apples and finds 8 more. She gives a third of them away. How many are left?",
    "A ferry carries 48 cars a trip. How many trips do 310 cars need, and how full is the last?",
    "Solve 3x + 14 = 5x - 22, and check the answer by substitution.",
    "Two pipes fill a tank in 6 and 9 hours. How long do they take together?",
    "Find the sum of all multiples of 7 between 100 and 400.",
    "The price of a coat falls by 20% and then rises by 15% to 138 euros. What was it at first?",
    "How many ways can 5 people sit in a row if two of them refuse to sit side by side?",
    "Three fair dice are rolled. What is the probability that they add up to 10?",
    "Compute the greatest common divisor of 1386 and 3213 by Euclid's method.",
    "One side of a rectangle is 5 cm longer than the other, and its area is 176. Find both sides.",
    "Differentiate f(x) = x^3 ln x, and find where f has its minimum.",
    "Kofi cycles 18 km uphill at 12 km/h and returns at 36 km/h. What is his average speed?",
    "What is the remainder when 7 to the power 222 is divided by 13?",
    "Savings of 2,500 earn 4% a year, compounded yearly. What are they worth after 3 years?",
    "Mix a 10% and a 35% salt solution to get 5 litres at 20%. How much of each is needed?",
    "Prove by induction that the first n odd numbers add up to n squared.",
    "Lena is three times as old as Jun. In 12 years she will be twice as old. How old are they?",
    "Give the equation of the line through (2, -1) and (6, 7), and where it meets each axis.",
    "Tickets cost 9 for adults and 4 for children. 120 tickets made 805. How many of each sold?",
    "Integrate x times e to the power 2x from 0 to 1.",
    "Invert the matrix with rows (4, 7) and (2, 6).",
    "In how many zeros does 130 factorial end?",
};

static const char *const CODE[] = {
    "Write a Python function for the maximum of a list of numbers, without calling max.",
    "Implement binary search in C over a sorted array of int, returning -1 if the key is absent.",
    "Give an SQL query for the top three spenders in each country, from customers and orders.",
    "In JavaScript, write a debounce function and show how to use it on a search box.",
    "Merge overlapping intervals in Python. Include type hints and three tests.",
    "Build a least-recently-used cache class in Java with get and put in constant time.",
    "Create a Bash script that lists the ten largest files under a folder given as its argument.",
    "Using Rust, count how often each word occurs in standard input and print the top five.",
    "Convert Roman numerals to integers in Python, raising ValueError on malformed input.",
    "Show a Go program that squares the numbers 1 to 100 with four workers and a channel.",
    "Explain and fix the fault:\n\ndef add(x, items=[]):\n    items.append(x)\n    return items",
    "Reverse a singly linked list in C++, first with a loop and then recursively.",
    "Check in Python whether the brackets in a string are balanced, for all three kinds.",
    "Define a TypeScript type for a tree of comments, and a function that returns its depth.",
    "Code Dijkstra's algorithm in Python with heapq, for a graph held as adjacency lists.",
    "Make an HTML sign-up form with labels, validation attributes and a little CSS.",
    "Return the edit distance between two strings in Python, by dynamic programming.",
    "Draft a Dockerfile for a small Flask service that runs as a user other than root.",
    "Generate all primes below n in C with the sieve of Eratosthenes.",
    "Read a CSV file of dates and amounts in Python, and print the total for each month.",
    "Rewrite this with async and await:\n\nfetch(url).then(r => r.json()).then(show).catch(warn);",
    "Sort an array by merge sort in Kotlin, with a comment on each step.",
};

static const char *const CHAT[] = {
    "Tell me a story about the otter who kept a lighthouse.",
    "Explain to a ten-year-old why the sea has tides.",
    "Plan three rainy days in Lisbon for someone who likes books and food.",
    "Compose a polite email asking a landlord to repair the heating before the weekend.",
    "What should I weigh up when choosing between renting and buying a home?",
    "Suggest a week of vegetarian dinners that each take under half an hour.",
    "Describe how a vaccine teaches the immune system, in plain words.",
    "I start running next week and have never exercised. How should my first month look?",
    "Compare trains and planes for a journey of 700 km: time, cost, comfort and emissions.",
    "Why did the printing press change Europe so quickly?",
    "Help me prepare a two-minute toast for my sister's wedding.",
    "My basil plant keeps wilting. List the likely causes and what to do about each.",
    "Pretend you are a museum guide, and introduce a room of old maps.",
    "Summarise the arguments for and against a four-day working week.",
    "How does a bank create money when it makes a loan?",
    "Invent a board game for four players that teaches children about weather.",
    "Teach me ten phrases of Italian for a restaurant, with their pronunciation.",
    "Outline a talk that introduces sleep science to first-year students.",
    "Our team's meetings always overrun. Propose five rules that would shorten them.",
    "Review an imaginary novel about a clockmaker who loses a day every year.",
    "Which questions should I ask before adopting an older dog?",
    "Imagine a city without private cars, and walk me through one morning there.",
};

static_assert(COUNT_OF(MATHS) == COUNT_OF(CODE) && COUNT_OF(CODE) == COUNT_OF(CHAT),
              "the categories are interleaved, so they must have equal lengths");

void prompts_add_builtin(prompt_vec *out) {
    for (size_t i = 0; i < COUNT_OF(MATHS); i++) {
        char *problem = mem_format("%s\nShow your working, step by step.", MATHS[i]);
        vec_push(out, prompt_from_text(problem));
        vec_push(out, prompt_from_text(CODE[i]));
        vec_push(out, prompt_from_text(CHAT[i]));
        free(problem);
    }
}

void prompts_add_demo(prompt_vec *out) {
    static const char *const NAMES[] = {"Ada", "Cleo", "Elif", "Gita", "Ines", "Kofi", "Lena"};
    static const char *const REDUCTIONS[] = {"sum", "product", "count", "maximum", "minimum"};
    static const char *const NOUNS[] = {"apples", "coins",   "books",   "shells",
                                        "stamps", "pencils", "marbles", "cookies"};
    /* The array lengths are coprime, so all prompts are distinct. */
    for (size_t i = 0; i < COUNT_OF(REDUCTIONS) * COUNT_OF(NOUNS); i++) {
        const char *name = NAMES[i % COUNT_OF(NAMES)], *noun = NOUNS[i % COUNT_OF(NOUNS)];
        char *sum = mem_format("%s has %zu %s and finds %zu more. How many %s does %s have?", name,
                               2 + i % 7, noun, 2 + i / 5, noun, name);
        char *code = mem_format("Write a Python function for the %s of a list of %s.",
                                REDUCTIONS[i % COUNT_OF(REDUCTIONS)], noun);
        vec_push(out, prompt_from_text(sum));
        vec_push(out, prompt_from_text(code));
        free(sum);
        free(code);
    }
}
